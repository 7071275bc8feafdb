// Token and position embeddings.
#include "kernels/cuda/simt.cuh"
#include "kernels/positions.h"

namespace lockstep::cuda {
namespace {

struct Tokens {
  const int32_t* ids;
  int64_t count, width;
  Positions positions;
  op::VocabularyRange range;
};

// Each warp takes one token.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    Embed(Tokens tokens, const T* table, const T* positions, T* y) {
  const int64_t token = WarpInGrid();
  if (token >= tokens.count) return;
  const int32_t id = tokens.ids[token];
  const int64_t width = tokens.width;
  const int64_t position = tokens.positions.Of(token);
  for (int64_t col = Lane() * kPack; col < width; col += kStrip) {
    Pack sum = {};
    if (tokens.range.Contains(id)) {
      sum = Load(table + (id - tokens.range.first) * width, col, width);
      if (positions != nullptr) sum = sum + Load(positions + position * width, col, width);
    }
    Store(sum, y + token * width, col, width);
  }
}

// There is a block for each strip of each token, in sorted order. The block of the first token with
// an id sums all tokens with that id, and the others' blocks return at once. So each row has one
// writer, with no atomics.
template <typename T, typename Sum>
__global__ void __launch_bounds__(kThreads)
    AddToTable(Tokens tokens, const int32_t* order, int64_t strips, const T* d_y, Sum* d_table) {
  __shared__ StripStaging staging;
  const int64_t first = blockIdx.x / strips;
  const int32_t id = tokens.ids[order[first]];
  if (!tokens.range.Contains(id) || (first > 0 && tokens.ids[order[first - 1]] == id)) return;
  // An exponential search finds the last token with this id, since most runs are short.
  int64_t last = first;
  int64_t leap = 1;
  const auto same = [&](int64_t index) {
    return index < tokens.count && tokens.ids[order[index]] == id;
  };
  for (; same(last + leap); leap *= 2) last += leap;
  for (leap /= 2; leap > 0; leap /= 2) last += same(last + leap) ? leap : 0;
  AddRowsToStrip(
      last - first + 1, [&](int64_t i) { return d_y + order[first + i] * tokens.width; },
      blockIdx.x % strips, tokens.width, d_table + (id - tokens.range.first) * tokens.width,
      op::Write::kAdd, staging);
}

// Seen as a ragged matrix with a row for each document, d_y's column sums are the positions'
// gradient.
template <typename T, typename Sum>
__global__ void __launch_bounds__(kThreads)
    AddToPositions(const T* d_y, Positions positions, int64_t width, int64_t size, op::Write write,
                   Sum* d_positions) {
  const int64_t first = ThreadInGrid() * kPack;
  if (first >= size) return;
  Pack sum = {};
  for (int64_t document = 0; document < positions.documents(); ++document) {
    const int64_t end = positions.Length(document) * width;
    if (first < end) sum = sum + Load(d_y + positions.Start(document) * width, first, end);
  }
  if (write == op::Write::kAdd) sum = Load(d_positions, first, size) + sum;
  Store(sum, d_positions, first, size);
}

}  // namespace

void Launch(Queue& queue, const op::Embedding& op) {
  const Tokens tokens = {As<int32_t>(op.ids), op.y.rows(), op.y.cols(),
                         Positions(op.documents, op.y.rows(), op.length), op.range};
  WithType(op.y.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, CeilDiv(tokens.count, kWarps), Embed<T>, tokens, As<T>(op.table),
                 As<T>(op.positions), As<T>(op.y));
  });
}

void Launch(Queue& queue, const op::EmbeddingBackward& op) {
  const Tokens tokens = {As<int32_t>(op.ids), op.d_y.rows(), op.d_y.cols(),
                         Positions(op.documents, op.d_y.rows(), op.length), op.range};
  const int64_t strips = CeilDiv(tokens.width, kStrip);
  const int64_t size = op.length * tokens.width;
  if (op.d_table) {
    if (op.table_write == op::Write::kSet) Launch(queue, op::Fill{op.d_table, 0});
    WithTypes(op.d_y.dtype(), op.d_table.dtype(), [&]<typename T, typename Sum>(T, Sum) {
      LaunchBlocks(queue, tokens.count * strips, AddToTable<T, Sum>, tokens, As<int32_t>(op.order),
                   strips, As<T>(op.d_y), As<Sum>(op.d_table));
    });
  }
  if (!op.d_positions) return;
  WithTypes(op.d_y.dtype(), op.d_positions.dtype(), [&]<typename T, typename Sum>(T, Sum) {
    LaunchBlocks(queue, CeilDiv(size, kThreads * kPack), AddToPositions<T, Sum>, As<T>(op.d_y),
                 tokens.positions, tokens.width, size, op.positions_write, As<Sum>(op.d_positions));
  });
}

}  // namespace lockstep::cuda
