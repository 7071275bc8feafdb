#include "cli/verbs/layouts.h"

#include <algorithm>
#include <thread>

#include "absl/strings/str_format.h"
#include "job/resized.h"
#include "job/resolve.h"
#include "worker/optimizer/adamw.h"
#include "worker/state/model_state.h"

namespace lockstep {
namespace {

// Estimates the bytes that `rank` sends in one step, over all three parallel axes.
double BytesSentBy(const v1::ResolvedJob& job, int rank) {
  const v1::JobSpec& spec = job.spec();
  const Position position = Position::OfRank(rank, spec.parallel());
  const double weight = SizeOf(DTypeOf(spec.precision()));
  const double gradient = spec.gradient_dtype() == v1::GRADIENT_DTYPE_MODEL ? weight : 4;
  const double turns = MicroBatchesOf(spec);
  // The bytes of hidden state that pass between two layers in a step.
  const double boundaries =
      turns * spec.batch().micro() * spec.data().sequence_length() * job.model().width() * weight;
  // The share of a buffer that a rank sends in a ring reduce-scatter or all-gather. An all-reduce
  // is one of each.
  const auto ring = [](Axis axis) { return (axis.size - 1.0) / axis.size; };

  double sent = boundaries * ((position.first_stage() ? 0 : 1) + (position.last_stage() ? 0 : 1));
  for (const UnitLayout& unit : MakeParameterTable(job.model(), position)) {
    const bool block = unit.kind == UnitLayout::kBlock;
    sent += 2 * ring(position.tensor) * boundaries *
            (!block                        ? 1
             : spec.parallel().recompute() ? 6
                                           : 4);
    const auto mirrored = std::ranges::find_if(unit.trained.parameters, &Parameter::mirrored);
    const bool all_reduced = mirrored != unit.trained.parameters.end();
    const double reductions = all_reduced ? 2 : block && position.zero >= 2 ? turns : 1;
    const double gathers = block && position.zero == 3 ? 2 * turns : 1;
    sent += ring(position.shard) * unit.trained.size * (reductions * gradient + gathers * weight);
    if (position.zero == 3) sent += ring(position.shard) * unit.frozen.size * gathers * weight;
    sent += 2 * ring(position.copy) * gradient *
            (all_reduced ? unit.trained.size : unit.trained.shard.count);
    if (mirrored != unit.trained.parameters.end()) sent += mirrored->size() * gradient;
  }
  return sent;
}

// Costs the layout in `job`, and sets the job's micro-batch and `recompute` so that it fits if it
// can.
Layout Evaluate(v1::ResolvedJob& job, Hardware hardware, int64_t memory_bytes) {
  v1::JobSpec& spec = *job.mutable_spec();
  Layout layout;
  for (const bool recompute : {false, true}) {
    spec.mutable_parallel()->set_recompute(recompute);
    ChooseMicroBatch(job, hardware, memory_bytes);
    layout = {spec.parallel(), spec.batch().micro(),
              hardware.Needs(FullestRank(job, hardware).bytes)};
    if (layout.memory_bytes <= memory_bytes) break;
  }
  const int stages = spec.parallel().pipeline();
  // All the middle stages send about the same, so one stands for them.
  for (const int stage : {0, std::min(1, stages - 1), stages - 1}) {
    const double sent = BytesSentBy(job, stage * spec.parallel().tensor() * spec.parallel().data());
    layout.communication_bytes =
        std::max(layout.communication_bytes, static_cast<int64_t>(std::min(sent, 0x1p62)));
  }
  layout.idle = (stages - 1.0) / (MicroBatchesOf(spec) + stages - 1);
  return layout;
}

// Returns each ZeRO stage that the layout allows, with each size of group.
std::vector<std::pair<int, int>> ZeroChoices(const v1::ParallelSpec& parallel) {
  std::vector<std::pair<int, int>> choices = {{0, 1}};
  for (int zero = 1; zero <= (parallel.pipeline() > 1 ? 1 : 3); ++zero) {
    for (int group = parallel.data(); group > 1; --group) {
      if (parallel.data() % group == 0) choices.emplace_back(zero, group);
    }
  }
  return choices;
}

}  // namespace

void ChooseMicroBatch(v1::ResolvedJob& job, Hardware hardware, int64_t memory_bytes) {
  constexpr int64_t kUsableBytesOf80GbCard = 75'000'000'000;
  if (!job.micro_is_auto()) return;
  job.mutable_spec()->mutable_batch()->set_micro(LargestAutoMicroBatch(job.spec(), hardware.gpu));
  FitMicroBatch(job, hardware,
                hardware.gpu && memory_bytes == kAnyMemory ? kUsableBytesOf80GbCard : memory_bytes);
}

std::vector<Layout> LayoutsFor(v1::ResolvedJob job, int devices, Hardware hardware,
                               int64_t memory_bytes) {
  std::vector<Layout> layouts;
  v1::ParallelSpec& parallel = *job.mutable_spec()->mutable_parallel();
  parallel.clear_min_data();  // It is of the job's own layout.
  const int64_t least_batch = job.micro_is_auto() ? 1 : job.spec().batch().micro();
  for (int tensor = 1; tensor <= devices; ++tensor) {
    if (devices % tensor != 0 || !TensorDegreeFits(job.model(), tensor)) continue;
    for (int pipeline = 1; pipeline <= job.model().layers(); ++pipeline) {
      const int data = devices / tensor / pipeline;
      if (tensor * pipeline * data != devices ||
          job.spec().batch().global() % (data * least_batch) != 0)
        continue;
      parallel.set_tensor(tensor);
      parallel.set_pipeline(pipeline);
      parallel.set_data(data);
      for (const auto& [zero, group] : ZeroChoices(parallel)) {
        parallel.set_zero(zero);
        parallel.set_zero_group(group);
        layouts.push_back(Evaluate(job, hardware, memory_bytes));
      }
    }
  }
  std::ranges::stable_sort(layouts, {}, [](const Layout& one) {
    return std::pair(one.communication_bytes, one.memory_bytes);
  });
  return layouts;
}

Hardware HardwareFor(const v1::JobSpec& spec) {
  const int cores = static_cast<int>(std::thread::hardware_concurrency());
  Hardware hardware = {
      spec.device() != v1::DEVICE_CPU,
      spec.threads() > 0 ? spec.threads() : std::max(1, cores / WorldSize(spec.parallel()))};
  if (hardware.gpu && spec.attention() != v1::ATTENTION_CHUNKED)
    hardware.fused = {.deterministic = spec.deterministic()};
  return hardware;
}

// A checkpoint has the master weights and each of the optimizer's slots, all in fp32, and
// nothing of what is frozen.
int64_t CheckpointBytes(const v1::ResolvedJob& job) {
  return (1 + std::ssize(AdamW().Slots())) * SizeOf(DType::kF32) * TrainedElements(job.model());
}

std::string FormatSize(int64_t bytes) {
  return bytes >= 1'000'000'000 ? absl::StrFormat("%.2f GB", bytes / 1e9)
                                : absl::StrFormat("%.1f MB", bytes / 1e6);
}

}  // namespace lockstep
