// The arithmetic of a reduction between processes.
#pragma once

#include <span>

#include "kernels/tensor.h"

namespace lockstep::cpu {

// sum = round(terms[0] + terms[1] + ...), added left to right in fp32, on the calling thread. All
// tensors are in host memory and of one size. `sum` may be one of the terms.
void SumInOrder(std::span<const Tensor> terms, Tensor sum);

}  // namespace lockstep::cpu
