// The kernels between chunked attention's batched products.
#include "kernels/cuda/softmax.cuh"
#include "kernels/positions.h"

namespace lockstep::cuda {
namespace {

// Maps between the two layouts of heads: joined, with a token's heads side by side, and apart, with
// each head's matrix in one piece. A block takes one token, and each thread takes a pack of one
// head at a time. The divisions are 32-bit, which is several times cheaper than 64.
struct HeadMap {
  HeadMap(Heads heads, const Tensor& joined, const Tensor& apart)
      : shape(heads),
        joined_width(joined.cols()),
        apart_width(apart.cols()),
        packs_per_head(static_cast<unsigned>(CeilDiv(heads.head_width, kPack))),
        slots(static_cast<unsigned>(joined.cols() / heads.head_width)),
        group(slots == heads.heads
                  ? 1
                  : static_cast<unsigned>(2 * heads.heads / (slots - heads.heads))) {}

  // Calls visit(offset of the head's row when joined, that of its first copy when apart, copies,
  // column).
  template <typename Visit>
  __device__ void ForEachPack(Visit visit) const {
    const auto heads = static_cast<unsigned>(shape.heads);
    const auto length = static_cast<unsigned>(shape.length);
    for (unsigned pack = threadIdx.x; pack < slots * packs_per_head; pack += kThreads) {
      const unsigned slot = pack / packs_per_head;
      const unsigned repeated = slot < heads ? slot : heads + (slot - heads) * group;
      const int64_t matrix =
          (repeated / heads * shape.sequences + blockIdx.x / length) * heads + repeated % heads;
      visit(blockIdx.x * joined_width + slot * shape.head_width,
            (matrix * length + blockIdx.x % length) * apart_width, slot < heads ? 1 : group,
            pack % packs_per_head * kPack);
    }
  }

  __device__ int64_t matrix_size() const { return shape.length * apart_width; }

  Heads shape;
  int64_t joined_width, apart_width;
  unsigned packs_per_head, slots, group;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) SplitHeads(HeadMap map, const T* joined, T* apart) {
  map.ForEachPack([&](int64_t from, int64_t to, unsigned copies, int64_t col) {
    const Pack values = Load(joined + from, col, map.shape.head_width);
    for (unsigned copy = 0; copy < copies; ++copy)
      Store(values, apart + to + copy * map.matrix_size(), col, map.apart_width);
  });
}

template <typename T, typename Wide>
__global__ void __launch_bounds__(kThreads) JoinHeads(HeadMap map, const Wide* apart, T* joined) {
  map.ForEachPack([&](int64_t to, int64_t from, unsigned copies, int64_t col) {
    Pack sum = {};
    for (unsigned copy = 0; copy < copies; ++copy)
      sum = sum + Load(apart + from + copy * map.matrix_size(), col, map.shape.head_width);
    Store(sum, joined + to, col, map.shape.head_width);
  });
}

// The columns of a row of scores that its query sees: from `begin` up to `end`.
struct Visible {
  int64_t begin, end;

  __device__ Pack From(const float* row, int64_t col, float hidden) const {
    Pack values = Load(row, col, end, hidden);
    LOCKSTEP_FOR_PACK(i) values.at[i] = col + i < begin ? hidden : values.at[i];
    return values;
  }
};

// A warp takes one query's row of scores. It reads no key after the query, and its second read of
// the row comes from cache.
struct ScoreRows {
  explicit ScoreRows(const ScoreChunk& chunk)
      : scores(As<float>(chunk.scores)),
        log_sum_exps(As<float>(chunk.op.log_sum_exp)),
        positions(chunk.op.documents, chunk.op.y.rows(), chunk.op.length),
        count(chunk.scores.rows()),
        stride(chunk.scores.cols()),
        first_query(chunk.first_query),
        queries(chunk.queries),
        first_key(chunk.first_key),
        length(chunk.op.length),
        heads(chunk.op.heads),
        window(chunk.op.window > 0 ? chunk.op.window : length) {}

  __device__ int64_t start() const { return WarpInGrid() * stride; }
  __device__ int64_t query() const { return first_query + WarpInGrid() % queries; }
  __device__ float& log_sum_exp() const {
    return log_sum_exps[WarpInGrid() / queries * length + query()];
  }
  __device__ Visible visible() const {
    const int64_t position = positions.Of(WarpInGrid() / queries / heads * length + query());
    const int64_t end = query() + 1 - first_key;
    return {end - (position < window ? position + 1 : window), end};
  }

  // Returns exp(score - offset), and 0 for the keys that are masked.
  __device__ Pack Weights(int64_t col, Visible seen, float offset) const {
    Pack weights = seen.From(scores + start(), col, -INFINITY);
    LOCKSTEP_FOR_PACK(i) weights.at[i] = expf(weights.at[i] - offset);
    return weights;
  }

  const float* scores;
  float* log_sum_exps;
  Positions positions;
  int64_t count, stride, first_query, queries, first_key, length, heads, window;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) Softmax(ScoreRows rows, T* probabilities) {
  if (WarpInGrid() >= rows.count) return;
  const Visible visible = rows.visible();
  Normalizer own;
  for (int64_t col = Lane() * kPack; col < visible.end; col += kStrip)
    own.Add(visible.From(rows.scores + rows.start(), col, -INFINITY));
  const float largest = AcrossWarp(own.largest, Larger());
  const float sum = AcrossWarp(own.SumAgainst(largest));
  if (Lane() == 0) rows.log_sum_exp() = largest + logf(sum);
  const float share = 1 / sum;
  for (int64_t col = Lane() * kPack; col < rows.stride; col += kStrip) {
    Pack p = rows.Weights(col, visible, largest);
    LOCKSTEP_FOR_PACK(i) p.at[i] *= share;
    Store(p, probabilities + rows.start(), col, rows.stride);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    SoftmaxBackward(ScoreRows rows, const float* d_probabilities, T* probabilities, T* d_scores) {
  if (WarpInGrid() >= rows.count) return;
  const Visible visible = rows.visible();
  const float log_sum_exp = rows.log_sum_exp();
  float dot = 0;
  for (int64_t col = Lane() * kPack; col < visible.end; col += kStrip) {
    const Pack p = rows.Weights(col, visible, log_sum_exp);
    const Pack d_p = visible.From(d_probabilities + rows.start(), col, 0);
    LOCKSTEP_FOR_PACK(i) dot += p.at[i] * d_p.at[i];
  }
  const float expected = AcrossWarp(dot);
  for (int64_t col = Lane() * kPack; col < rows.stride; col += kStrip) {
    const Pack p = rows.Weights(col, visible, log_sum_exp);
    Pack gradient = visible.From(d_probabilities + rows.start(), col, 0);
    LOCKSTEP_FOR_PACK(i) gradient.at[i] = p.at[i] * (gradient.at[i] - expected);
    Store(p, probabilities + rows.start(), col, rows.stride);
    Store(gradient, d_scores + rows.start(), col, rows.stride);
  }
}

}  // namespace

void LaunchSplitHeads(Queue& queue, Heads shape, Tensor joined, Tensor apart) {
  WithType(joined.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, joined.rows(), SplitHeads<T>, HeadMap(shape, joined, apart), As<T>(joined),
                 As<T>(apart));
  });
}

void LaunchJoinHeads(Queue& queue, Heads shape, Tensor apart, Tensor joined) {
  WithTypes(joined.dtype(), apart.dtype(), [&]<typename T, typename Wide>(T, Wide) {
    LaunchBlocks(queue, joined.rows(), JoinHeads<T, Wide>, HeadMap(shape, joined, apart),
                 As<Wide>(apart), As<T>(joined));
  });
}

void LaunchSoftmax(Queue& queue, const ScoreChunk& chunk, Tensor probabilities) {
  WithType(probabilities.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, CeilDiv(chunk.scores.rows(), kWarps), Softmax<T>, ScoreRows(chunk),
                 As<T>(probabilities));
  });
}

void LaunchSoftmaxBackward(Queue& queue, const ScoreChunk& chunk, Tensor d_probabilities,
                           Tensor probabilities, Tensor d_scores) {
  WithType(probabilities.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, CeilDiv(chunk.scores.rows(), kWarps), SoftmaxBackward<T>, ScoreRows(chunk),
                 As<float>(d_probabilities), As<T>(probabilities), As<T>(d_scores));
  });
}

}  // namespace lockstep::cuda
