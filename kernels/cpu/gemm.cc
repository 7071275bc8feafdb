#include "kernels/cpu/gemm.h"

#include <algorithm>
#include <utility>

#include "absl/log/check.h"
#include "oneapi/dnnl/dnnl.h"

namespace lockstep::cpu {
namespace {

// The length of the fewest, nearly equal pieces that cover `size`, in whole cache lines.
int64_t PieceLength(int64_t size, int64_t limit) {
  return Scratch::Footprint(CeilDiv(size, CeilDiv(size, limit)));
}

// A piece of a factor, in fp32 and with a padded stride.
Factor Piece(Factor factor, int64_t row, int64_t col, int64_t rows, int64_t cols,
             Scratch& scratch) {
  if (factor.transposed) {
    std::swap(row, col);
    std::swap(rows, cols);
  }
  const Block widened = TakeBlock(scratch, rows, cols);
  Convert(factor.block.At(row, col), widened, rows, cols);
  return {widened, factor.transposed};
}

}  // namespace

void Gemm(Factor a, Factor b, Block c, int64_t m, int64_t n, int64_t k, float alpha, float beta) {
  CHECK_EQ(dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', m, n, k, alpha,
                      a.block.as<float>(), a.block.stride(), b.block.as<float>(), b.block.stride(),
                      beta, c.as<float>(), c.stride()),
           dnnl_success);
}

TiledProduct::TiledProduct(Factor a, Factor b, int64_t m, int64_t n, int64_t k)
    : a_(a),
      b_(b),
      m_(m),
      n_(n),
      k_(k),
      tile_rows_(PieceLength(m, kMaxRows)),
      tile_cols_(PieceLength(n, kMaxCols)),
      depth_(PieceLength(k, kMaxDepth)) {}

TiledProduct::Tile TiledProduct::Compute(int64_t index, Scratch scratch) const {
  Tile tile = Locate(index);
  tile.values = TakeBlock(scratch, tile.rows, tile.cols);
  Multiply(tile, /*add=*/false, scratch);
  return tile;
}

void TiledProduct::Store(int64_t index, Block out, bool add, Scratch scratch) const {
  Tile tile = Locate(index);
  const Block target = out.At(tile.row, tile.col);
  const bool in_place = out.dtype() == DType::kF32;
  tile.values = in_place ? target : TakeBlock(scratch, tile.rows, tile.cols);
  if (!in_place && add) Convert(target, tile.values, tile.rows, tile.cols);
  Multiply(tile, add, scratch);
  if (!in_place) Convert(tile.values, target, tile.rows, tile.cols);
}

TiledProduct::Tile TiledProduct::Locate(int64_t index) const {
  const int64_t across = CeilDiv(n_, tile_cols_);
  const int64_t row = index / across * tile_rows_;
  const int64_t col = index % across * tile_cols_;
  return {row, col, std::min(tile_rows_, m_ - row), std::min(tile_cols_, n_ - col), Tensor()};
}

void TiledProduct::Multiply(const Tile& tile, bool add, Scratch scratch) const {
  for (int64_t first = 0; first < k_; first += depth_) {
    const int64_t depth = std::min(depth_, k_ - first);
    Scratch pieces = scratch;
    const Factor a = Piece(a_, tile.row, first, tile.rows, depth, pieces);
    const Factor b = Piece(b_, first, tile.col, depth, tile.cols, pieces);
    Gemm(a, b, tile.values, tile.rows, tile.cols, depth, 1, add || first > 0 ? 1 : 0);
  }
}

}  // namespace lockstep::cpu
