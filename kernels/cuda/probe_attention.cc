// Compares fused attention with chunked attention, on a short copy of the job's own problem.
#include <limits>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "kernels/cuda/probe.h"
#include "kernels/cuda/probe_bench.h"
#include "kernels/errors.h"

namespace lockstep::cuda {
namespace {

constexpr int64_t kLongest = 328;  // Three of cuDNN's tiles, the last of them ragged.
constexpr int64_t kSequences = 2;

// Returns the probe's workload. It keeps the job's heads, and so its strides, and has a window and
// documents if the job does.
Workload Shorten(const Workload& workload) {
  Workload small = workload;
  small.sequences = kSequences;
  small.length = std::min(AttentionShape::Of(workload).length, kLongest);
  small.window =
      AttentionShape::Of(workload).window > 0 ? std::min(workload.window, small.length / 3 + 1) : 0;
  small.documents = workload.documents > 0 ? 4 : 0;
  small.longest_document = 0;
  small.widest = 1;
  small.largest_scan = 0;
  return small;
}

struct Results {
  std::vector<float> y, d_qkv;
  // Whether an inf in d_y reached d_qkv. If not, the loss scaler would never see an overflow.
  bool shows_overflow = false;

  bool operator==(const Results&) const = default;
};

// Runs both passes on seeded inputs, by whichever path the GPU is set to.
absl::StatusOr<Results> Attend(Gpu& gpu, const Workload& small) {
  const AttentionShape shape = AttentionShape::Of(small);
  const int64_t tokens = small.sequences * small.length, width = shape.heads * shape.head_width;
  const int64_t qkv_width = width + 2 * shape.kv_heads * shape.head_width;
  std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto normal = [&](int64_t cols, float deviation) {
    std::normal_distribution<float> distribution(0, deviation);
    std::vector<float> values(tokens * cols);
    for (float& value : values) value = distribution(random);
    return values;
  };
  // Scores then have a deviation of 1, whatever the scale.
  const float deviation =
      1 / std::sqrt(shape.scale * std::sqrt(static_cast<float>(shape.head_width)));

  ProbeBench bench(gpu, small);
  op::Attention forward = {.qkv = bench.Put(normal(qkv_width, deviation), qkv_width),
                           .length = small.length,
                           .heads = shape.heads,
                           .y = bench.Output(tokens, width),
                           .log_sum_exp = bench.Output(tokens, shape.heads, DType::kF32),
                           .scale = shape.scale,
                           .window = shape.window};
  if (shape.packed) {
    const auto length = static_cast<int32_t>(small.length);
    forward.documents.offsets = bench.PutIntegers({0, length / 3, length, length, 2 * length});
  }
  std::vector<float> d_y = normal(width, 1);
  const Tensor d_qkv = bench.Output(tokens, qkv_width);
  bench.Run(forward);
  bench.Run(op::AttentionBackward{forward, bench.Put(d_y, width), d_qkv});
  Results results = {bench.Get(forward.y), bench.Get(d_qkv)};

  d_y.back() = std::numeric_limits<float>::infinity();
  bench.Run(op::AttentionBackward{forward, bench.Put(d_y, width), d_qkv});
  results.shows_overflow = !AllFinite(bench.Get(d_qkv));
  RETURN_IF_ERROR(bench.status());
  return results;
}

// Some columns of a result, which are compared token by token. Both paths round a few times, at
// different places. A token whose true values are near 0 gets the slack of an average one.
struct Part {
  const char* name;
  const std::vector<float>&fused, &chunked;
  int64_t first, count;

  bool Agrees(int64_t tokens, DType dtype) const {
    const int64_t stride = std::ssize(fused) / tokens;
    std::vector<double> sizes, errors;
    double mean_size = 0;
    for (int64_t token = 0; token < tokens; ++token) {
      double size = 0, error = 0;
      for (int64_t at = token * stride + first; at < token * stride + first + count; ++at) {
        size += std::pow(chunked[at], 2);
        error += std::pow(fused[at] - chunked[at], 2);
      }
      sizes.push_back(std::sqrt(size));
      errors.push_back(std::sqrt(error));
      mean_size += sizes.back() / tokens;
    }
    for (int64_t token = 0; token < tokens; ++token) {
      if (!(errors[token] <= 8 * RoundoffOf(dtype) * (sizes[token] + mean_size))) return false;
    }
    return true;
  }
};

absl::Status Compare(const Results& fused, const Results& chunked, const Workload& small) {
  const AttentionShape shape = AttentionShape::Of(small);
  const int64_t q = shape.heads * shape.head_width, kv = shape.kv_heads * shape.head_width;
  const Part parts[] = {{"output", fused.y, chunked.y, 0, q},
                        {"gradient of the queries", fused.d_qkv, chunked.d_qkv, 0, q},
                        {"gradient of the keys", fused.d_qkv, chunked.d_qkv, q, kv},
                        {"gradient of the values", fused.d_qkv, chunked.d_qkv, q + kv, kv}};
  for (const Part& part : parts) {
    if (!part.Agrees(small.sequences * small.length, small.dtype))
      return UnsupportedError(absl::StrCat("cuDNN's ", part.name, " was wrong in the probe"));
  }
  if (!fused.shows_overflow) return UnsupportedError("cuDNN hid an overflow in the probe");
  return absl::OkStatus();
}

absl::Status Probe(Gpu& gpu, const Workload& workload, const FusedLayout& real) {
  const absl::Cleanup forget = [&] { gpu.ChunkAttention(); };
  const Workload small = Shorten(workload);
  // The probe's problem is cut into slices in the same way as the job's.
  FusedLayout layout = FusedLayout::For(small, real.options);
  if (real.slice.batch < real.shape.batch) layout.slice.batch = 1;
  if (real.slice.kv_heads < real.shape.kv_heads) layout.slice = real.slice;

  RETURN_IF_ERROR(gpu.FuseAttention(layout));
  const absl::StatusOr<Results> fused = Attend(gpu, small);
  RETURN_IF_ERROR(fused.status());
  absl::StatusOr<Results> again = real.options.deterministic ? Attend(gpu, small) : fused;
  RETURN_IF_ERROR(again.status());
  gpu.ChunkAttention();
  ASSIGN_OR_RETURN(const Results chunked, Attend(gpu, small));
  RETURN_IF_ERROR(Compare(*fused, chunked, small));
  if (*again != *fused) return UnsupportedError("cuDNN did not repeat its bits in the probe");
  return absl::OkStatus();
}

}  // namespace

absl::Status ProbeAndFuseAttention(Gpu& gpu, const Workload& workload, bool deterministic) {
  std::vector<FusedLayout> layouts;
  for (const Workload& one : workload.ByWindow()) {
    const FusedLayout layout = FusedLayout::For(one, {deterministic, gpu.card().architecture});
    if (!layouts.empty() && layouts.back().shape == layout.shape) continue;
    if (const std::string obstacle = layout.Obstacle(); !obstacle.empty())
      return UnsupportedError(obstacle);
    RETURN_IF_ERROR(Probe(gpu, one, layout));
    layouts.push_back(layout);
  }
  // The workspace has room for one path only, so every window is fused or none is.
  absl::Status fused;
  for (const FusedLayout& layout : layouts) fused.Update(gpu.FuseAttention(layout));
  if (!fused.ok()) gpu.ChunkAttention();
  return fused;
}

}  // namespace lockstep::cuda
