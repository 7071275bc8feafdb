#include "kernels/cpu/multiply.h"

#include <algorithm>

#include "hwy/cache_control.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/multiply.cc"
#include "hwy/foreach_target.h"  // Must come before simd-inl.h.
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

// A patch is the part of a product whose sums stay in registers. They fill three quarters of the
// registers: 24 of AVX-512's 32, or 12 of 16.

constexpr int kPatchVectors = HWY_REGISTERS / 8;
constexpr int64_t kVector = hn::MaxLanes(Tag());
constexpr int64_t kPanel = kPatchVectors * kVector;
static_assert(Panels::kWidest % kPanel == 0);
constexpr int64_t kStepsPerFetch = 4;
constexpr int64_t kStepsAhead = 8;

float* PanelAt(Panels panels, int64_t row, int64_t col) {
  return panels.data + (col / kPanel * panels.rows + row) * kPanel + col % kPanel;
}

template <typename T>
void PackRows(Block from, Panels to, int64_t rows, int64_t cols) {
  constexpr int64_t kRowsAhead = 4;  // Rows are too short for the hardware's prefetcher.
  for (int64_t row = 0; row < rows; ++row) {
    const T* source = from.At(row).as<T>();
    const T* later = from.At(std::min(row + kRowsAhead, rows - 1)).as<T>();
    ForEachVector(cols, [=](Lanes at) HWY_ATTR {
      hwy::Prefetch(later + at.first);
      hn::Store(Load(source, at), Tag(), PanelAt(to, row, at.first));
    });
  }
}

// Transposes a square of vectors. Each round interleaves the rows of its two halves, and it takes
// log2(side) rounds.
HWY_INLINE void Transpose(Vec (&square)[kVector]) {
  HWY_UNROLL(4)
  for (int64_t round = 1; round < kVector; round *= 2) {
    Vec dealt[kVector];
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kVector / 2; ++i) {
      dealt[2 * i] = hn::InterleaveWholeLower(Tag(), square[i], square[i + kVector / 2]);
      dealt[2 * i + 1] = hn::InterleaveWholeUpper(Tag(), square[i], square[i + kVector / 2]);
    }
    HWY_UNROLL(16)
    for (int64_t i = 0; i < kVector; ++i) square[i] = dealt[i];
  }
}

// Packs a transposed factor. A panel that reaches past the last column is padded with copies of
// that column.
template <typename T>
void PackColumns(Block from, Panels to, int64_t rows, int64_t cols) {
  for (int64_t col = 0; col < cols; col += kVector) {
    const auto source = [&](int64_t i) {
      return from.as<T>() + std::min(col + i, cols - 1) * from.stride();
    };
    ForEachVector(rows, [&](Lanes at) HWY_ATTR {
      Vec square[kVector];
      HWY_UNROLL(16)
      for (int64_t i = 0; i < kVector; ++i) {
        hwy::Prefetch(source(kVector + i) + at.first);
        square[i] = Load(source(i), at);
      }
      Transpose(square);
      float* target = PanelAt(to, at.first, col);
      HWY_UNROLL(16)
      for (size_t i = 0; i < kVector; ++i) {
        if (i < at.count) hn::Store(square[i], Tag(), target + i * kPanel);
      }
    });
  }
}

void PackFactor(Factor from, Panels to, int64_t rows, int64_t cols) {
  WithType(from.block.dtype(), [&]<typename T>(T) HWY_ATTR {
    (from.transposed ? PackColumns<T> : PackRows<T>)(from.block, to, rows, cols);
  });
}

// Computes the patch of a product that starts at `row` and `col`.
template <int kRows, int kVectors>
HWY_NOINLINE HWY_FLATTEN void MultiplyPatch(const Product& product, int64_t row, int64_t col,
                                            Lookahead& lookahead) {
  const float* a = product.a.At(row, 0).block.as<float>();
  const int64_t down = product.a.transposed ? 1 : product.a.block.stride();
  const int64_t along = product.a.transposed ? product.a.block.stride() : 1;
  const float* b = PanelAt(product.b, 0, col);
  float* c = product.c.At(row, col).as<float>();
  const int64_t c_stride = product.c.stride();

  Vec sums[kRows][kVectors];
  const auto for_each_sum = [&](auto visit) HWY_ATTR {
    HWY_UNROLL(6)
    for (int i = 0; i < kRows; ++i) {
      HWY_UNROLL(4)
      for (int j = 0; j < kVectors; ++j) visit(sums[i][j], i, j);
    }
  };
  for_each_sum([](Vec& sum, int, int) HWY_ATTR { sum = Splat(0); });
  // Unrolling this loop makes the compiler shuffle the sums between registers.
  for (int64_t left = product.k; left > 0; --left, a += along, b += kPanel) {
    if (left % kStepsPerFetch == 0) lookahead.FetchLine();
    hwy::Prefetch(a + kPatchRows + kStepsAhead * along);  // This matters if `a` is transposed.
    for_each_sum([&](Vec& sum, int i, int j) HWY_ATTR {
      sum = hn::MulAdd(Splat(a[i * down]), hn::Load(Tag(), b + j * kVector), sum);
    });
  }
  const bool add = product.add;
  for_each_sum([&](Vec& sum, int i, int j) HWY_ATTR {
    float* to = c + i * c_stride + j * kVector;
    hn::StoreU(add ? hn::Add(hn::LoadU(Tag(), to), sum) : sum, Tag(), to);
  });
}

// Computes the largest patch that fits in what is left of the product.
template <int kRows = kPatchRows, int kVectors = kPatchVectors>
HWY_INLINE void MultiplyAt(const Product& product, int64_t row, int64_t col, Lookahead& lookahead) {
  if constexpr (kRows > 1 && kVectors == kPatchVectors) {
    if (product.m - row < kRows)
      return MultiplyAt<kRows - 1, kVectors>(product, row, col, lookahead);
  }
  if constexpr (kVectors > 1) {
    if (product.n - col <= (kVectors - 1) * kVector)
      return MultiplyAt<kRows, kVectors - 1>(product, row, col, lookahead);
  }
  MultiplyPatch<kRows, kVectors>(product, row, col, lookahead);
}

// A few rows of `a` stay in the first-level cache, while the panels stream past from the second.
void MultiplyPatches(const Product& product, Lookahead lookahead) {
  for (int64_t row = 0; row < product.m; row += kPatchRows) {
    for (int64_t col = 0; col < product.n; col += kPanel) MultiplyAt(product, row, col, lookahead);
  }
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(PackFactor);
void Pack(Factor from, Panels to, int64_t rows, int64_t cols) {
  HWY_DYNAMIC_DISPATCH(PackFactor)(from, to, rows, cols);
}

HWY_EXPORT(MultiplyPatches);
void Multiply(const Product& product, Lookahead lookahead) {
  HWY_DYNAMIC_DISPATCH(MultiplyPatches)(product, lookahead);
}

}  // namespace lockstep::cpu
#endif
