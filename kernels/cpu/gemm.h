// Matrix products in fp32 from oneDNN, cut into tiles that are the tasks of an op.
#pragma once

#include <cstdint>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/team.h"

namespace lockstep::cpu {

// A factor of a product: a block, or its transpose.
struct Factor {
  Block block;
  bool transposed = false;
};

inline Factor Transposed(Block block) { return {block, true}; }

// c[m, n] = alpha a[m, k] b[k, n] + beta c, all in fp32. Call it only from a team's task.
void Gemm(Factor a, Factor b, Block c, int64_t m, int64_t n, int64_t k, float alpha, float beta);

// oneDNN reads its factors in place, down their columns. With a stride of an odd number of cache
// lines a column spreads over all the sets of the cache, which makes a product up to 40% faster.
constexpr int64_t PaddedStride(int64_t cols) { return (CeilDiv(cols, 16) | 1) * 16; }

inline Block TakeBlock(Scratch& scratch, int64_t rows, int64_t cols) {
  return {scratch.Take(rows * PaddedStride(cols)), PaddedStride(cols)};
}

// a[m, k] b[k, n], for factors of any floating-point type.
class TiledProduct {
 public:
  struct Tile {
    int64_t row, col, rows, cols;
    Block values;  // fp32
  };

  // A factor is widened one piece at a time, just before oneDNN reads it, so the piece is
  // still in cache and no fp32 copy of a tensor exists. Larger tiles widen each value fewer times;
  // smaller ones give more threads work.
  static constexpr int64_t kMaxRows = 256;
  static constexpr int64_t kMaxCols = 384;
  static constexpr int64_t kMaxDepth = 256;
  static constexpr int64_t kScratch =
      (PaddedStride(kMaxRows) + PaddedStride(kMaxCols)) * PaddedStride(kMaxDepth) +
      kMaxRows * PaddedStride(kMaxCols);

  TiledProduct(Factor a, Factor b, int64_t m, int64_t n, int64_t k);

  int64_t tiles() const { return CeilDiv(m_, tile_rows_) * CeilDiv(n_, tile_cols_); }

  // Computes one tile, unrounded, into scratch.
  Tile Compute(int64_t index, Scratch scratch) const;

  // One tile of out = round(product), or with `add` of out = round(out + product).
  void Store(int64_t index, Block out, bool add, Scratch scratch) const;

 private:
  Tile Locate(int64_t index) const;
  void Multiply(const Tile& tile, bool add, Scratch scratch) const;

  Factor a_, b_;
  int64_t m_, n_, k_;
  int64_t tile_rows_, tile_cols_, depth_;
};

}  // namespace lockstep::cpu
