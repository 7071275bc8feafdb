// Causal self-attention. A task is one head of one sequence. It takes its queries in chunks, each
// against the keys up to its own end, so most of the masked half is never computed.
//
// Scores are held as [key, query]. Each query then has a vector lane to itself, and a softmax needs
// no sum across lanes.
#include <algorithm>
#include <cmath>
#include <limits>

#include "base/status_macros.h"
#include "kernels/cpu/multiply.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cc"
#include "hwy/foreach_target.h"  // Must come before the next.
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kChunk = kAttentionChunk;

// A task's view of one sequence: where its heads lie in the op's tensors, and scratch for them in
// fp32.
class Sequence {
 public:
  Sequence(const op::Attention& op, int64_t index, Scratch scratch)
      : length(op.length),
        width(op.head_width()),
        scale(1 / std::sqrt(static_cast<float>(width))),
        op_(op),
        index_(index),
        scratch_(scratch) {}

  // The head at `place` among a tensor's heads.
  Block Head(const Tensor& tensor, int64_t place) const {
    return Block(tensor).At(index_ * length, place * width);
  }
  Block Keys(const Tensor& qkv, int64_t head) const {
    return Head(qkv, op_.heads + head / op_.group());
  }
  Block Values(const Tensor& qkv, int64_t head) const {
    return Keys(qkv, head).At(0, op_.heads / op_.group() * width);
  }
  float* LogSumExp(int64_t head) const {
    return static_cast<float*>(op_.log_sum_exp.data()) + (index_ * op_.heads + head) * length;
  }

  Block NewMatrix(int64_t rows) { return TakeBlock(scratch_, rows, width); }
  Block NewScores() { return {scratch_.Take(length * kChunk), kChunk}; }
  Panels NewPanels(int64_t rows, int64_t cols) { return Panels::Take(scratch_, rows, cols); }

  Block Widened(Block head) {
    const Block copy = NewMatrix(length);
    Convert(head, copy, length, width);
    return copy;
  }
  Panels Packed(Block head) {
    const Panels copy = NewPanels(length, width);
    Pack({head}, copy, length, width);
    return copy;
  }

  const int64_t length;
  const int64_t width;
  const float scale;

 private:
  const op::Attention& op_;
  int64_t index_;
  Scratch scratch_;
};

// The queries of one vector, in a chunk of scores.
struct Queries {
  int64_t first;  // The position of the first.
  Lanes lanes;
  int64_t keys;  // Of the chunk.

  // How many keys the last of them sees.
  HWY_INLINE int64_t visible() const { return first + static_cast<int64_t>(lanes.count); }

  HWY_INLINE float* Of(Block scores, int64_t key) const {
    return scores.as<float>() + key * kChunk + lanes.first;
  }
  HWY_INLINE Vec Get(Block scores, int64_t key) const { return hn::Load(Tag(), Of(scores, key)); }
  HWY_INLINE void Put(Vec v, Block scores, int64_t key) const {
    hn::Store(v, Tag(), Of(scores, key));
  }

  // `v` for the queries that see `key`, and `hidden` for the others.
  HWY_INLINE Vec Masked(Vec v, int64_t key, float hidden = 0) const {
    return key <= first ? v : hn::IfThenElse(hn::FirstN(Tag(), key - first), Splat(hidden), v);
  }
  HWY_INLINE void ClearHidden(Block scores) const {
    for (int64_t key = visible(); key < keys; ++key) Put(Splat(0), scores, key);
  }
};

// Turns scores into weights, which are probabilities times the query's total.
void Weigh(Queries q, Block scores, float scale, float* largest_scores, float* totals) {
  constexpr float kLowest = -std::numeric_limits<float>::infinity();
  Vec largest = Splat(kLowest);
  for (int64_t key = 0; key < q.visible(); ++key)
    largest = hn::Max(largest, q.Masked(q.Get(scores, key), key, kLowest));
  Vec total = Splat(0);
  for (int64_t key = 0; key < q.visible(); ++key) {
    const Vec weight =
        q.Masked(Exp(hn::Mul(hn::Sub(q.Get(scores, key), largest), Splat(scale))), key);
    total = hn::Add(total, weight);
    q.Put(weight, scores, key);
  }
  q.ClearHidden(scores);
  Store(largest, largest_scores, q.lanes);
  Store(total, totals, q.lanes);
}

// Turns scores into probabilities p, and the gradient of p into that of the unscaled scores.
void SoftmaxBackward(Queries q, Block scores, Block gradient, float scale, Vec log_sum_exp) {
  Vec expected = Splat(0);
  for (int64_t key = 0; key < q.visible(); ++key) {
    // Not fused: the forward pass rounded this product, and a large score must cancel exactly.
    const Vec scaled = hn::Mul(q.Get(scores, key), Splat(scale));
    const Vec p = q.Masked(Exp(hn::Sub(scaled, log_sum_exp)), key);
    expected = hn::MulAdd(p, q.Masked(q.Get(gradient, key), key), expected);
    q.Put(p, scores, key);
  }
  for (int64_t key = 0; key < q.visible(); ++key) {
    const Vec slope = hn::Mul(hn::Sub(q.Get(gradient, key), expected), Splat(scale));
    q.Put(q.Masked(hn::Mul(q.Get(scores, key), slope), key), gradient, key);
  }
  q.ClearHidden(scores);
  q.ClearHidden(gradient);
}

void Forward(const op::Attention& op, Sequence s, int64_t head) {
  const Block k = s.Widened(s.Keys(op.qkv, head));
  const Panels v = s.Packed(s.Values(op.qkv, head));
  const Panels q = s.NewPanels(s.width, kChunk);
  const Block y = s.NewMatrix(kChunk), weights = s.NewScores();
  for (int64_t first = 0; first < s.length; first += kChunk) {
    const int64_t queries = std::min(kChunk, s.length - first);
    const int64_t keys = first + queries;
    Pack(Transposed(s.Head(op.qkv, head).At(first)), q, s.width, queries);
    Multiply({{k}, q, weights, keys, queries, s.width});
    float largest[kChunk], totals[kChunk];
    ForEachVector(queries, [&](Lanes at) HWY_ATTR {
      Weigh({first + at.first, at, keys}, weights, s.scale, largest, totals);
    });
    Multiply({Transposed(weights), v, y, queries, s.width, keys});
    for (int64_t i = 0; i < queries; ++i) {
      s.LogSumExp(head)[first + i] = largest[i] * s.scale + std::log(totals[i]);
      const float* sums = y.At(i).as<float>();
      const Block out = s.Head(op.y, head).At(first + i);
      const Vec share = Splat(1 / totals[i]);
      ForEachVector(s.width,
                    [=](Lanes at) HWY_ATTR { Store(hn::Mul(Load(sums, at), share), out, at); });
    }
  }
}

// All the heads that share the keys and values of `first_head`, since they add to one gradient.
void Backward(const op::AttentionBackward& op, Sequence s, int64_t first_head) {
  const Tensor& qkv = op.forward.qkv;
  const Block k = s.Widened(s.Keys(qkv, first_head)), v = s.Widened(s.Values(qkv, first_head));
  const Panels k_panels = s.Packed(s.Keys(qkv, first_head));
  const Panels rows = s.NewPanels(kChunk, s.width), columns = s.NewPanels(s.width, kChunk);
  const Block d_q = s.NewMatrix(kChunk), d_k = s.NewMatrix(s.length), d_v = s.NewMatrix(s.length);
  const Block p = s.NewScores(), d_scores = s.NewScores();
  bool add = false;
  for (int64_t head = first_head; head < first_head + op.forward.group(); ++head) {
    // The last chunk goes first: it sees every key, so it sets all of d_k and d_v.
    for (int64_t first = (s.length - 1) / kChunk * kChunk; first >= 0;
         first -= kChunk, add = true) {
      const int64_t queries = std::min(kChunk, s.length - first);
      const int64_t keys = first + queries;
      const Block q = s.Head(qkv, head).At(first), d_y = s.Head(op.d_y, head).At(first);
      Pack(Transposed(q), columns, s.width, queries);
      Multiply({{k}, columns, p, keys, queries, s.width});
      Pack(Transposed(d_y), columns, s.width, queries);
      Multiply({{v}, columns, d_scores, keys, queries, s.width});
      ForEachVector(queries, [&](Lanes at) HWY_ATTR {
        SoftmaxBackward({first + at.first, at, keys}, p, d_scores, s.scale,
                        Load(s.LogSumExp(head) + first, at));
      });
      Pack({d_y}, rows, queries, s.width);
      Multiply({{p}, rows, d_v, keys, s.width, queries, add});
      Pack({q}, rows, queries, s.width);
      Multiply({{d_scores}, rows, d_k, keys, s.width, queries, add});
      Multiply({Transposed(d_scores), k_panels, d_q, queries, s.width, keys});
      Convert(d_q, s.Head(op.d_qkv, head).At(first), queries, s.width);
    }
  }
  Convert(d_k, s.Keys(op.d_qkv, first_head), s.length, s.width);
  Convert(d_v, s.Values(op.d_qkv, first_head), s.length, s.width);
}

// A task for every `stride`th head of each sequence.
absl::Status ForHeads(const op::Attention& op, int64_t stride, const Team& team,
                      absl::FunctionRef<void(Sequence, int64_t head)> run) {
  RETURN_IF_ERROR(team.Require(AttentionScratch(op.length, op.head_width())));
  team.ForEachTask(op.y.rows() / op.length * op.heads / stride,
                   [&](int64_t task, Scratch scratch) HWY_ATTR {
                     run(Sequence(op, task * stride / op.heads, scratch), task * stride % op.heads);
                   });
  return absl::OkStatus();
}

absl::Status Attention(const op::Attention& op, const Team& team) {
  return ForHeads(op, 1, team, [&](Sequence s, int64_t head) HWY_ATTR { Forward(op, s, head); });
}

absl::Status AttentionBackward(const op::AttentionBackward& op, const Team& team) {
  return ForHeads(op.forward, op.forward.group(), team,
                  [&](Sequence s, int64_t head) HWY_ATTR { Backward(op, s, head); });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

LOCKSTEP_DISPATCH_OP(Attention)
LOCKSTEP_DISPATCH_OP(AttentionBackward)

}  // namespace lockstep::cpu
#endif
