// Products of 16-bit factors on the CPU's own 16-bit instructions, through oneDNN.
#pragma once

#include <cstdint>

#include "kernels/cpu/multiply.h"

namespace lockstep::cpu {

// bf16 needs AVX512-BF16 or AMX, and fp16 needs AMX-FP16. AVX512-FP16 would also add in fp16.
bool HasNativeProduct(DType dtype);

// c[m, n] = a[m, k] b[k, n] on the calling thread, summed in fp32. Returns false, having done
// nothing, if the CPU or the library has no such product.
bool MultiplyNatively(Factor a, Factor b, Block c, int64_t m, int64_t n, int64_t k);

// Overrides what the CPU has. With AVX-512, oneDNN then emulates the bf16 instructions.
void SetNativeProductsForTest(bool on);

}  // namespace lockstep::cpu
