// Counts the launches, FLOPs and bytes of one step on the doubles, and estimates an H100's time.
// No GPU is involved, and nothing is timed. `./dev gpu-cost` runs it.
#include <cstdlib>
#include <iostream>
#include <map>

#include "absl/strings/str_format.h"
#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "bench/observed_rank.h"
#include "job/resolve.h"
#include "kernels/cuda/device.h"
#include "nlohmann/json.hpp"
#include "tests/cuda/counting.h"
#include "worker/inventory.h"

namespace lockstep {
namespace {

// A launch takes the longer of its FLOPs and its bytes at these rates, and then the overhead.
constexpr double kFlopsPerSecond = 695e12;
constexpr double kBytesPerSecond = 2.4e12;
constexpr double kLaunchSeconds = 4e-6;
constexpr double kPeakFlopsPerSecond = 989e12;
constexpr char kMemoryBytes[] = "85000000000";

struct Cost {
  void Add(const doubles::Launch& launch) {
    ++launches;
    flops += launch.flops;
    bytes += launch.bytes;
    seconds +=
        std::max(launch.flops / kFlopsPerSecond, launch.bytes / kBytesPerSecond) + kLaunchSeconds;
  }

  int64_t launches = 0;
  double flops = 0, bytes = 0, seconds = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Cost, launches, flops, bytes, seconds)

// Sets the job and the GPU up as a worker would, but without the probes, which need real results.
// Returns whether attention is fused.
bool TakeFastPaths(v1::ResolvedJob& job, cuda::Gpu& gpu) {
  Hardware hardware = {.gpu = true};
  if (job.spec().attention() != v1::ATTENTION_CHUNKED)
    hardware.fused = {job.spec().deterministic(), gpu.card().architecture};
  if (job.micro_is_auto())
    job.mutable_spec()->mutable_batch()->set_micro(
        LargestAutoMicroBatch(job.spec(), /*on_gpu=*/true));
  FitMicroBatch(job, hardware, gpu.MemoryBytes());
  const Workload workload = Trainer::Plan(job, 0, /*on_host=*/false).workload;
  if (workload.dtype != DType::kF32 && job.spec().gelu() == v1::GELU_AUTO)
    gpu.Use(cuda::GeluEpilogues::kWherePossible);
  return hardware.fused && std::ranges::all_of(workload.ByWindow(), [&](const Workload& one) {
           return gpu.FuseAttention(cuda::FusedLayout::For(one, *hardware.fused)).ok();
         });
}

absl::StatusOr<int> Main(std::span<char*> words) {
  std::string job_file;
  std::vector<std::string> overrides;
  bool json = false;
  CommandLine line("./dev gpu-cost",
                   "Counts one worker's step on the doubles, and estimates its time on an H100.",
                   words);
  line.AddArgument("JOB", &job_file);
  line.AddList("set", "KEY=VALUE", &overrides, "override a key of the job; may be repeated");
  line.AddSwitch("json", &json, "print JSON");
  RETURN_IF_ERROR(line.Parse());
  ASSIGN_OR_RETURN(v1::ResolvedJob job, ResolveJob(job_file, overrides));
  setenv("DOUBLE_MEMORY", kMemoryBytes, /*replace=*/0);

  Cost total;
  std::map<std::string, Cost> by_op;
  Cost* of_this_op = nullptr;
  doubles::StartCounting([&](const doubles::Launch& launch) {
    if (of_this_op == nullptr) return;
    of_this_op->Add(launch);
    total.Add(launch);
  });
  ASSIGN_OR_RETURN(const auto gpu, cuda::OpenGpu(0, DTypeOf(job.spec().precision())));
  const char* attention = TakeFastPaths(job, *gpu) ? "fused" : "chunked";
  ASSIGN_OR_RETURN(const auto rank, ObservedRank::Create(job, *gpu));
  RETURN_IF_ERROR(rank->Step(nullptr));  // The first step also does what is needed only once.
  RETURN_IF_ERROR(rank->Step([&](std::string_view op, absl::FunctionRef<void()> run) {
    of_this_op = &by_op[std::string(op)];
    run();
  }));

  const v1::JobSpec& spec = job.spec();
  const double mfu = ModelFlops(job) / total.seconds / kPeakFlopsPerSecond;
  const double rate = 1.0 * spec.batch().global() * spec.data().sequence_length() / total.seconds;
  if (json) {
    std::cout << nlohmann::json{{"micro", spec.batch().micro()},
                                {"attention", attention},
                                {"total", total},
                                {"by_op", by_op},
                                {"estimated_mfu", mfu},
                                {"estimated_tokens_per_second", rate}}
              << "\n";
    return kExitDone;
  }
  std::cout << absl::StrFormat(
      "%s: %d x %d tokens a step, batch.micro %d, %s attention\n%-20s %9s %9s %9s %13s\n", job_file,
      spec.batch().global(), spec.data().sequence_length(), spec.batch().micro(), attention, "op",
      "launches", "GB moved", "TFLOP", "estimated ms");
  const auto print = [](std::string_view name, const Cost& cost) {
    std::cout << absl::StrFormat("%-20s %9d %9.2f %9.2f %13.2f\n", name, cost.launches,
                                 cost.bytes / 1e9, cost.flops / 1e12, cost.seconds * 1e3);
  };
  for (const auto& [name, cost] : by_op) print(name, cost);
  print("in all", total);
  std::cout << absl::StrFormat(
      "Estimated for an H100, and not measured: %.1f%% MFU, %.0f tokens/s\n\n", 100 * mfu, rate);
  return kExitDone;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::Conclude(lockstep::Main(std::span(argv, argc)));
}
