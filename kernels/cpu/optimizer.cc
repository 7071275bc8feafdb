// The two passes over the gradients: op::Scan, and op::Update, which is AdamW. Both are bound by
// memory bandwidth.
#include <algorithm>
#include <numeric>
#include <span>

#include "base/status_macros.h"
#include "kernels/adamw.h"
#include "kernels/segments.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/optimizer.cc"
#include "hwy/foreach_target.h"  // Must come before simd-inl.h.
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

int64_t TasksOf(const op::Segment& segment) {
  return CeilDiv(segment.size, Team::kElementsPerTask);
}

// Cuts the segments into pieces, numbered in order, and runs a task for each.
void ForEachPiece(std::span<const op::Segment> segments, const Team& team,
                  absl::FunctionRef<void(int64_t task, op::Segment piece)> run) {
  int64_t tasks = 0;
  for (const op::Segment& segment : segments) tasks += TasksOf(segment);
  team.ForEachTask(tasks, [&](int64_t task, Scratch) HWY_ATTR {
    int64_t index = task;
    const op::Segment* segment = segments.data();
    for (; index >= TasksOf(*segment); ++segment) index -= TasksOf(*segment);
    const int64_t skipped = index * Team::kElementsPerTask;
    run(task, {segment->offset + skipped, std::min(Team::kElementsPerTask, segment->size - skipped),
               segment->decay});
  });
}

// Runs `sum_of` on every piece, and writes each segment's total to `sums`, unless that is absent.
// The segments lie among so many `elements`.
absl::Status SumOverPieces(std::span<const op::Segment> segments, int64_t elements, Tensor sums,
                           const Team& team, absl::FunctionRef<double(op::Segment)> sum_of) {
  const int64_t scratch = sums ? ScanScratch(elements) : 0;
  RETURN_IF_ERROR(team.Require(scratch));
  auto* partials = reinterpret_cast<double*>(team.ScratchOf(0).Take(scratch));
  // A task searches the list for its segment, so chunks keep that search short.
  ForEachChunk(segments, [&](std::span<const op::Segment> chunk, size_t first) HWY_ATTR {
    ForEachPiece(chunk, team, [&](int64_t task, op::Segment piece) HWY_ATTR {
      const double sum = sum_of(piece);
      if (sums) partials[task] = sum;
    });
    if (!sums) return;
    const double* partial = partials;
    double* sum = static_cast<double*>(sums.data()) + first;
    for (const op::Segment& segment : chunk) {
      *sum++ = std::accumulate(partial, partial + TasksOf(segment), 0.0);
      partial += TasksOf(segment);
    }
  });
  return absl::OkStatus();
}

// The squares are doubles, because a finite gradient of 1e20 would overflow fp32.
double SumOfSquares(const Tensor& values) {
  const hn::Repartition<double, Tag> wide;
  auto lower_sum = hn::Zero(wide);
  auto upper_sum = hn::Zero(wide);
  ForEachVector(values.size(), [&](Lanes at) HWY_ATTR {
    const Vec v = Load(values, at);
    const auto lower = hn::PromoteLowerTo(wide, v);
    const auto upper = hn::PromoteUpperTo(wide, v);
    lower_sum = hn::MulAdd(lower, lower, lower_sum);
    upper_sum = hn::MulAdd(upper, upper, upper_sum);
  });
  return hn::ReduceSum(wide, hn::Add(lower_sum, upper_sum));
}

absl::Status Scan(const op::Scan& op, const Team& team) {
  return SumOverPieces(op.segments, op.gradients.size(), op.sums, team,
                       [&](op::Segment piece) HWY_ATTR {
                         return SumOfSquares(op.gradients.Elements(piece.offset, piece.size));
                       });
}

absl::Status Update(const op::Update& op, const Team& team) {
  const AdamWConstants constants = ConstantsOf(op);
  const auto update = [&](op::Segment piece) HWY_ATTR -> double {
    // No store below can alias this copy, so it stays in registers.
    const AdamWConstants c = constants;
    const float shrink = piece.decay ? c.shrink : 1;
    const Block gradients = Block(op.gradients).At(0, piece.offset);
    const Block weights = Block(op.weights).At(0, piece.offset);
    float* masters = Block(op.master).At(0, piece.offset).as<float>();
    float* ms = Block(op.m).At(0, piece.offset).as<float>();
    float* vs = Block(op.v).At(0, piece.offset).as<float>();
    const bool measures = static_cast<bool>(op.moved);
    Vec moved = Splat(0);
    ForEachVector(piece.size, [&](Lanes at) HWY_ATTR {
      const Vec g = hn::Mul(hn::Mul(Load(gradients, at), Splat(c.inverse_scale)), Splat(c.clip));
      const Vec m = hn::MulAdd(Splat(c.beta1), Load(ms, at), hn::Mul(Splat(c.one_minus_beta1), g));
      const Vec v = hn::MulAdd(Splat(c.beta2), Load(vs, at),
                               hn::Mul(hn::Mul(Splat(c.one_minus_beta2), g), g));
      const Vec denominator = hn::MulAdd(hn::Sqrt(v), Splat(c.v_correction), Splat(c.epsilon));
      const Vec before = Load(masters, at);
      const Vec master = hn::NegMulAdd(Splat(c.step_size), hn::Div(m, denominator),
                                       hn::Mul(before, Splat(shrink)));
      if (measures) moved = hn::MulAdd(hn::Sub(master, before), hn::Sub(master, before), moved);
      Store(m, ms, at);
      Store(v, vs, at);
      Store(master, masters, at);
      if (weights) Store(master, weights, at);
    });
    return Total(moved);
  };
  return SumOverPieces(op.segments, op.gradients.size(), op.moved, team, update);
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

LOCKSTEP_DISPATCH_OP(Scan)
LOCKSTEP_DISPATCH_OP(Update)

}  // namespace lockstep::cpu
#endif
