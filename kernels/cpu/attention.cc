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

// One head of one sequence: where it lies in the op's tensors, and its inputs in fp32.
class Head {
 public:
  Head(const op::Attention& op, int64_t task, Scratch scratch)
      : length(op.length),
        width(op.y.cols() / op.heads),
        scale(1 / std::sqrt(static_cast<float>(width))),
        log_sum_exp(static_cast<float*>(op.log_sum_exp.data()) + task * length),
        first_row_(task / op.heads * length),
        first_col_(task % op.heads * width),
        part_width_(op.y.cols()),
        scratch_(scratch) {}

  // `part` is 0 for queries, 1 for keys and 2 for values.
  Block Read(const Tensor& tensor, int part = 0) {
    const Block widened = NewMatrix();
    Convert(Locate(tensor, part), widened, length, width);
    return widened;
  }
  void Write(Block values, const Tensor& tensor, int part = 0) const {
    Convert(values, Locate(tensor, part), length, width);
  }

  Block NewMatrix() { return TakeBlock(scratch_, length, width); }
  Block NewScores() { return TakeBlock(scratch_, kChunk, length); }

  const int64_t length;
  const int64_t width;
  const float scale;
  float* const log_sum_exp;

 private:
  Block Locate(const Tensor& tensor, int part) const {
    return Block(tensor).At(first_row_, part * part_width_ + first_col_);
  }

  int64_t first_row_, first_col_, part_width_;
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

void Forward(const op::Attention& op, Head head) {
  const Block q = head.Read(op.qkv, 0);
  const Block k = head.Read(op.qkv, 1);
  const Block v = head.Read(op.qkv, 2);
  const Block y = head.NewMatrix();
  const Block p = head.NewScores();
  for (int64_t first = 0; first < head.length; first += kChunk) {
    const int64_t queries = std::min(kChunk, head.length - first);
    const int64_t keys = first + queries;
    Gemm({q.At(first)}, Transposed(k), p, queries, keys, head.width, head.scale, 0);
    for (int64_t i = 0; i < queries; ++i) {
      head.log_sum_exp[first + i] = Softmax(p.At(i).as<float>(), first + i + 1, keys);
    }
    Gemm({p}, {v}, y.At(first), queries, head.width, keys, 1, 0);
  }
  head.Write(y, op.y);
}

void Backward(const op::AttentionBackward& op, Head head) {
  const Block q = head.Read(op.forward.qkv, 0);
  const Block k = head.Read(op.forward.qkv, 1);
  const Block v = head.Read(op.forward.qkv, 2);
  const Block d_y = head.Read(op.d_y);
  const Block d_q = head.NewMatrix();
  const Block d_k = head.NewMatrix();
  const Block d_v = head.NewMatrix();
  const Block p = head.NewScores();
  const Block d_scores = head.NewScores();
  // The last chunk goes first: it sees every key, so it sets all of d_k and d_v.
  for (int64_t first = (head.length - 1) / kChunk * kChunk; first >= 0; first -= kChunk) {
    const int64_t queries = std::min(kChunk, head.length - first);
    const int64_t keys = first + queries;
    const float keep = keys == head.length ? 0 : 1;
    Gemm({q.At(first)}, Transposed(k), p, queries, keys, head.width, head.scale, 0);
    Gemm({d_y.At(first)}, Transposed(v), d_scores, queries, keys, head.width, 1, 0);
    for (int64_t i = 0; i < queries; ++i) {
      SoftmaxBackward(p.At(i).as<float>(), d_scores.At(i).as<float>(), first + i + 1, keys,
                      head.log_sum_exp[first + i]);
    }
    Gemm({d_scores}, {k}, d_q.At(first), queries, head.width, keys, head.scale, 0);
    Gemm(Transposed(d_scores), {q.At(first)}, d_k, keys, head.width, queries, head.scale, keep);
    Gemm(Transposed(p), {d_y.At(first)}, d_v, keys, head.width, queries, 1, keep);
  }
  head.Write(d_q, op.d_qkv, 0);
  head.Write(d_k, op.d_qkv, 1);
  head.Write(d_v, op.d_qkv, 2);
}

absl::Status ForEachHead(const op::Attention& op, const Team& team,
                         absl::FunctionRef<void(Head)> run) {
  RETURN_IF_ERROR(team.Require(AttentionScratch(op.length, op.y.cols() / op.heads)));
  team.ForEachTask(op.y.rows() / op.length * op.heads,
                   [&](int64_t task, Scratch scratch) HWY_ATTR { run(Head(op, task, scratch)); });
  return absl::OkStatus();
}

absl::Status Attention(const op::Attention& op, const Team& team) {
  return ForEachHead(op, team, [&](Head head) HWY_ATTR { Forward(op, head); });
}

absl::Status AttentionBackward(const op::AttentionBackward& op, const Team& team) {
  return ForEachHead(op.forward, team, [&](Head head) HWY_ATTR { Backward(op, head); });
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
