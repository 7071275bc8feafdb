// Compares cuBLASLt's GELU epilogues with our own kernels. GPT-2 needs the tanh form of GELU, and
// cuBLASLt's header does not say which form it computes.
#include <limits>

#include "base/status_macros.h"
#include "kernels/cuda/probe.h"
#include "kernels/cuda/probe_bench.h"
#include "kernels/errors.h"

namespace lockstep::cuda {
namespace {

constexpr int64_t kSide = 64;
// The erf form is 5e-4 from the tanh form near -2.7, where a rounding is far less than that.
constexpr float kSlack = 1.5e-4F;

struct Results {
  std::vector<float> y, activated, gradient;
  bool shows_overflow = false;
};

// Every product and sum here is exact in 16 bits, so the paths can differ only in GELU itself.
absl::StatusOr<Results> Activate(Gpu& gpu, DType dtype, GeluEpilogues epilogues) {
  std::vector<float> identity(kSide * kSide), grid(kSide * kSide), ones(kSide * kSide, 1),
      bias(kSide);
  for (int64_t i = 0; i < kSide; ++i) {
    identity[i * kSide + i] = 1;
    bias[i] = static_cast<float>(i % 5 - 2) / 4;
  }
  for (int64_t i = 0; i < kSide * kSide; ++i) grid[i] = static_cast<float>(i % 129 - 64) / 16;

  gpu.Use(epilogues);
  ProbeBench bench(gpu, {.dtype = dtype, .sequences = 1, .length = kSide, .widest = kSide});
  const auto square = [&] { return bench.Output(kSide, kSide); };
  const op::Linear forward = {.x = bench.Put(identity, kSide),
                              .weight = bench.Put(grid, kSide),
                              .bias = bench.Put(bias, kSide),
                              .y = square(),
                              .activated = square()};
  const auto backward = [&](const std::vector<float>& d_y) {
    const Tensor gradient = square();
    bench.Run(op::LinearGeluBackward{
        {.x = forward.activated,
         .weight = forward.x,
         .d_y = bench.Put(d_y, kSide),
         .d_x = gradient,
         .d_weight = square()},
        {.y = forward.y, .gradient = gradient, .d_bias = bench.Output(1, kSide)}});
    return bench.Get(gradient);
  };
  bench.Run(forward);
  Results results = {bench.Get(forward.y), bench.Get(forward.activated), backward(ones)};
  ones.back() = std::numeric_limits<float>::infinity();
  results.shows_overflow = !AllFinite(backward(ones));
  gpu.Use(GeluEpilogues::kNever);
  RETURN_IF_ERROR(bench.status());
  return results;
}

}  // namespace

absl::Status ProbeAndUseGeluEpilogues(Gpu& gpu, DType dtype) {
  if (dtype == DType::kF32) return UnsupportedError("they are used only in 16 bits");
  const absl::StatusOr<Results> fused = Activate(gpu, dtype, GeluEpilogues::kAlways);
  if (IsUnsupported(fused.status())) return UnsupportedError("cuBLASLt could not run its GELU");
  RETURN_IF_ERROR(fused.status());
  ASSIGN_OR_RETURN(const Results plain, Activate(gpu, dtype, GeluEpilogues::kNever));
  const auto near = [&](float got, float want) {
    return std::abs(got - want) <= 2 * RoundoffOf(dtype) * std::abs(want) + kSlack;
  };
  if (fused->y != plain.y || !std::ranges::equal(fused->activated, plain.activated, near) ||
      !std::ranges::equal(fused->gradient, plain.gradient, near) || !fused->shows_overflow)
    return UnsupportedError("cuBLASLt's GELU was wrong in the probe");
  gpu.Use(GeluEpilogues::kWherePossible);
  return absl::OkStatus();
}

}  // namespace lockstep::cuda
