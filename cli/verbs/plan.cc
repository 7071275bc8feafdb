// `lockstep plan` predicts the memory that a job needs, or lists the layouts that fit.
#include <iostream>

#include "absl/strings/str_format.h"
#include "base/command_line.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "cli/render/views.h"
#include "cli/verbs/layouts.h"
#include "cli/verbs/verbs.h"
#include "job/layout.h"
#include "job/resolve.h"
#include "models/parameter_table.h"

namespace lockstep {
namespace {

constexpr int kMostDevices = 4096;

std::string DescribeHealing(const v1::ParallelSpec& parallel) {
  if (CopiesOfState(parallel) > 1) {
    return absl::StrCat("The ranks hold ", CopiesOfState(parallel),
                        " copies of the state, so the run can heal from a peer.");
  }
  return absl::StrCat(
      "The ranks hold one copy of the state, so the run cannot heal: a lost worker costs the steps "
      "since the last checkpoint. ",
      parallel.data() > 1 ? "A smaller parallel.zero_group" : "A parallel.data of 2 or more",
      " keeps more.");
}

void PrintMemoryPlan(const v1::ResolvedJob& job, Hardware hardware, int64_t memory, bool json) {
  const auto [rank, bytes] = FullestRank(job, hardware);
  const int64_t checkpoint = CheckpointBytes(job);
  const int64_t trained = TrainedElements(job.model());
  const v1::ParallelSpec& parallel = job.spec().parallel();
  if (json) {
    std::cout << Json{{"parameters", job.parameters()},
                      {"trained_parameters", trained},
                      {"rank", rank},
                      {"micro", job.spec().batch().micro()},
                      {"model_state_bytes", bytes.model_state()},
                      {"weight_bytes", bytes[Use::kWeights]},
                      {"gradient_bytes", bytes[Use::kGradients]},
                      {"master_bytes", bytes[Use::kMaster]},
                      {"moment_bytes", bytes[Use::kOptimizer]},
                      {"activation_bytes", bytes[Use::kActivations]},
                      {"buffer_bytes", bytes[Use::kBuffers] + bytes[Use::kHost]},
                      {"host_bytes", bytes[Use::kHost]},
                      {"total_bytes", bytes.total()},
                      {"checkpoint_bytes", checkpoint},
                      {"copies", CopiesOfState(parallel)},
                      {"heals", CopiesOfState(parallel) > 1},
                      {"fits", hardware.Needs(bytes) <= memory}}
              << "\n";
    return;
  }
  std::cout << absl::StrFormat(
      "%d parameters%s. The fullest of %d ranks is rank %d. With batch.micro %d on a %s, it "
      "needs:\n\n",
      job.parameters(),
      trained < job.parameters() ? absl::StrCat(", of which ", trained, " are trained") : "",
      WorldSize(WithReplicas(parallel, FewestReplicas(parallel))), rank, job.spec().batch().micro(),
      hardware.gpu ? "GPU" : "CPU");
  const std::pair<const char*, int64_t> rows[] = {
      {"weights", bytes[Use::kWeights]},
      {"gradients", bytes[Use::kGradients]},
      {"master weights", bytes[Use::kMaster]},
      {"moments", bytes[Use::kOptimizer]},
      {"activations", bytes[Use::kActivations]},
      {"buffers", bytes[Use::kBuffers]},
      {"host buffers", bytes[Use::kHost]},
      {hardware.gpu ? "in all, on the GPU" : "in all", hardware.Needs(bytes)}};
  for (const auto& [name, size] : rows)
    std::cout << absl::StrFormat("  %-30s %10s\n", name, FormatSize(size));
  std::cout << "\nA checkpoint takes " << FormatSize(checkpoint) << ".\n"
            << DescribeHealing(parallel) << "\n";
  if (FewestReplicas(parallel) < parallel.data())
    std::cout << "These figures are for " << FewestReplicas(parallel)
              << " replicas, the fewest that parallel.min_data allows.\n";
  if (hardware.gpu && job.micro_is_auto() && memory == kAnyMemory)
    std::cout << "batch.micro is auto, so it shrinks to fit. This is for an 80 GB card: give "
                 "--memory for another.\n";
}

absl::Status PrintLayouts(const v1::ResolvedJob& job, int devices, Hardware hardware,
                          int64_t memory, bool json) {
  std::vector<Layout> layouts = LayoutsFor(job, devices, hardware, memory);
  if (layouts.empty()) {
    return BadInput(
        "--devices is ", devices,
        ", and no layout has that many ranks: tensor must divide the heads, pipeline be at "
        "most the layers, and data divide batch.global, ",
        job.spec().batch().global(), ". Change --devices or batch.global.");
  }
  const int64_t least = std::ranges::min(layouts, {}, &Layout::memory_bytes).memory_bytes;
  std::erase_if(layouts, [&](const Layout& layout) { return layout.memory_bytes > memory; });
  if (layouts.empty())
    return BadInput("no layout fits in ", FormatSize(memory), ". The smallest needs ",
                    FormatSize(least), ". Add devices, or lower data.sequence_length.");

  Json all = Json::array();
  std::string table =
      "tensor  pipeline  data  zero  group  recompute  micro     memory  sent a step  idle  "
      "heals\n";
  for (const auto& [parallel, micro, bytes, sent, idle] : layouts) {
    const bool heals = CopiesOfState(parallel) > 1;
    all.push_back({{"tensor", parallel.tensor()},
                   {"pipeline", parallel.pipeline()},
                   {"data", parallel.data()},
                   {"zero", parallel.zero()},
                   {"zero_group", parallel.zero_group()},
                   {"recompute", parallel.recompute()},
                   {"micro", micro},
                   {"memory_bytes", bytes},
                   {"communication_bytes", sent},
                   {"idle", idle},
                   {"heals", heals}});
    absl::StrAppendFormat(&table, "%6d %9d %5d %5d %6d %10s %6d %10s %12s %4.0f%% %6s\n",
                          parallel.tensor(), parallel.pipeline(), parallel.data(), parallel.zero(),
                          parallel.zero_group(), parallel.recompute() ? "yes" : "no", micro,
                          FormatSize(bytes), FormatSize(sent), 100 * idle, heals ? "yes" : "no");
  }
  std::cout << (json ? all.dump() + "\n" : table);
  return absl::OkStatus();
}

struct PlanFlags {
  std::string job;
  std::vector<std::string> overrides;
  int devices = 0;  // It stays 0 if the flag is not given.
  int64_t memory = kAnyMemory;
  bool json = false;
};

}  // namespace

absl::StatusOr<int> PlanVerb(CommandLine& line) {
  PlanFlags flags;
  line.AddArgument("JOB", &flags.job);
  line.AddList("set", "KEY=VALUE", &flags.overrides, "override a key of the job; may be repeated");
  line.AddNumber("devices", 1, kMostDevices, &flags.devices,
                 "list the layouts for so many, with the least communication first");
  line.AddSize("memory", &flags.memory, "what each has for Lockstep's tensors, such as 72GB");
  line.AddSwitch("json", &flags.json, "print JSON");
  RETURN_IF_ERROR(line.Parse());

  ASSIGN_OR_RETURN(v1::ResolvedJob job, ResolveShape(flags.job, flags.overrides));
  const Hardware hardware = HardwareFor(job.spec());

  if (flags.devices > 0) {
    RETURN_IF_ERROR(PrintLayouts(job, flags.devices, hardware, flags.memory, flags.json));
    return kExitDone;
  }
  ChooseMicroBatch(job, hardware, flags.memory);
  PrintMemoryPlan(job, hardware, flags.memory, flags.json);
  if (hardware.Needs(FullestRank(job, hardware).bytes) > flags.memory)
    Log("that does not fit in " + FormatSize(flags.memory) +
        ". --devices N lists the layouts that do.");
  return kExitDone;
}

}  // namespace lockstep
