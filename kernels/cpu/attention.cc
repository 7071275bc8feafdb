// Causal self-attention. A task is one head of one sequence. It takes its queries in chunks, each
// against the keys up to its own end, so most of the masked half is never computed.
#include <algorithm>
#include <cmath>

#include "base/status_macros.h"
#include "kernels/cpu/gemm.h"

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

  // In qkv, a head's keys and values are at these places among the heads.
  int64_t KeysOf(int64_t head) const { return op_.heads + head / op_.group(); }
  int64_t ValuesOf(int64_t head) const { return KeysOf(head) + op_.heads / op_.group(); }
  float* LogSumExp(int64_t head) const {
    return static_cast<float*>(op_.log_sum_exp.data()) + (index_ * op_.heads + head) * length;
  }

  Block Read(const Tensor& tensor, int64_t place, Block into) const {
    Convert(Locate(tensor, place), into, length, width);
    return into;
  }
  void Write(Block values, const Tensor& tensor, int64_t place) const {
    Convert(values, Locate(tensor, place), length, width);
  }

  Block NewMatrix() { return TakeBlock(scratch_, length, width); }
  Block NewScores() { return TakeBlock(scratch_, kChunk, length); }

  const int64_t length;
  const int64_t width;
  const float scale;

 private:
  Block Locate(const Tensor& tensor, int64_t place) const {
    return Block(tensor).At(index_ * length, place * width);
  }

  const op::Attention& op_;
  int64_t index_;
  Scratch scratch_;
};

// Turns the first `visible` of a query's scores into probabilities, and the rest into 0.
// Returns their log-sum-exp.
float Softmax(float* scores, int64_t visible, int64_t keys) {
  const float largest = Largest(scores, visible);
  Vec sum = Splat(0);
  ForEachVector(visible, [&](Lanes at) HWY_ATTR {
    const Vec weight = Within(at, Exp(hn::Sub(Load(scores, at), Splat(largest))));
    sum = hn::Add(sum, Store(weight, scores, at));
  });
  const float total = Total(sum);
  const Vec share = Splat(1 / total);
  ForEachVector(visible,
                [&](Lanes at) HWY_ATTR { Store(hn::Mul(Load(scores, at), share), scores, at); });
  std::fill(scores + visible, scores + keys, 0);
  return largest + std::log(total);
}

// Turns a query's scores into probabilities p, and the gradient of p into that of the scores.
void SoftmaxBackward(float* scores, float* gradient, int64_t visible, int64_t keys,
                     float log_sum_exp) {
  Vec dot = Splat(0);
  ForEachVector(visible, [&](Lanes at) HWY_ATTR {
    const Vec p = Within(at, Exp(hn::Sub(Load(scores, at), Splat(log_sum_exp))));
    dot = hn::MulAdd(Store(p, scores, at), Load(gradient, at), dot);
  });
  const Vec expected = Splat(Total(dot));
  ForEachVector(visible, [&](Lanes at) HWY_ATTR {
    Store(hn::Mul(Load(scores, at), hn::Sub(Load(gradient, at), expected)), gradient, at);
  });
  std::fill(scores + visible, scores + keys, 0);
  std::fill(gradient + visible, gradient + keys, 0);
}

void Forward(const op::Attention& op, Sequence s, int64_t head) {
  const Block q = s.Read(op.qkv, head, s.NewMatrix());
  const Block k = s.Read(op.qkv, s.KeysOf(head), s.NewMatrix());
  const Block v = s.Read(op.qkv, s.ValuesOf(head), s.NewMatrix());
  const Block y = s.NewMatrix();
  const Block p = s.NewScores();
  for (int64_t first = 0; first < s.length; first += kChunk) {
    const int64_t queries = std::min(kChunk, s.length - first);
    const int64_t keys = first + queries;
    Gemm({q.At(first)}, Transposed(k), p, queries, keys, s.width, s.scale, 0);
    for (int64_t i = 0; i < queries; ++i)
      s.LogSumExp(head)[first + i] = Softmax(p.At(i).as<float>(), first + i + 1, keys);
    Gemm({p}, {v}, y.At(first), queries, s.width, keys, 1, 0);
  }
  s.Write(y, op.y, head);
}

// All the heads that share the keys and values of `first_head`, since they add to one gradient.
void Backward(const op::AttentionBackward& op, Sequence s, int64_t first_head) {
  const Tensor& qkv = op.forward.qkv;
  const Block k = s.Read(qkv, s.KeysOf(first_head), s.NewMatrix());
  const Block v = s.Read(qkv, s.ValuesOf(first_head), s.NewMatrix());
  const Block q = s.NewMatrix(), d_y = s.NewMatrix();
  const Block d_q = s.NewMatrix(), d_k = s.NewMatrix(), d_v = s.NewMatrix();
  const Block p = s.NewScores(), d_scores = s.NewScores();
  float keep = 0;
  for (int64_t head = first_head; head < first_head + op.forward.group(); ++head) {
    s.Read(qkv, head, q);
    s.Read(op.d_y, head, d_y);
    // The last chunk goes first: it sees every key, so it sets all of d_k and d_v.
    for (int64_t first = (s.length - 1) / kChunk * kChunk; first >= 0; first -= kChunk, keep = 1) {
      const int64_t queries = std::min(kChunk, s.length - first);
      const int64_t keys = first + queries;
      Gemm({q.At(first)}, Transposed(k), p, queries, keys, s.width, s.scale, 0);
      Gemm({d_y.At(first)}, Transposed(v), d_scores, queries, keys, s.width, 1, 0);
      for (int64_t i = 0; i < queries; ++i)
        SoftmaxBackward(p.At(i).as<float>(), d_scores.At(i).as<float>(), first + i + 1, keys,
                        s.LogSumExp(head)[first + i]);
      Gemm({d_scores}, {k}, d_q.At(first), queries, s.width, keys, s.scale, 0);
      Gemm(Transposed(d_scores), {q.At(first)}, d_k, keys, s.width, queries, s.scale, keep);
      Gemm(Transposed(p), {d_y.At(first)}, d_v, keys, s.width, queries, 1, keep);
    }
    s.Write(d_q, op.d_qkv, head);
  }
  s.Write(d_k, op.d_qkv, s.KeysOf(first_head));
  s.Write(d_v, op.d_qkv, s.ValuesOf(first_head));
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
