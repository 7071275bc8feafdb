// Times each thing that the guard's watching adds to a step, beside a step without it, and prints
// the medians as JSON. Each is far below the noise of whole runs, so they are timed one by one.
#include <algorithm>
#include <iostream>

#include "absl/strings/str_format.h"
#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "bench/stopwatch.h"
#include "coordinator/core/decide.h"
#include "coordinator/core/window.h"
#include "coordinator/record/record.h"
#include "job/resolve.h"
#include "kernels/cpu/device.h"
#include "models/family.h"
#include "worker/trainer.h"

namespace lockstep {
namespace {

struct Pair {
  double without = 0;
  double added = 0;
};

// Takes turns with the two, and with which goes first.
absl::StatusOr<Pair> TimePairs(int pairs, absl::FunctionRef<absl::Status(bool with)> work) {
  std::vector<double> without, added;
  for (int pair = 0; pair < pairs; ++pair) {
    double seconds[2];
    for (const bool with : {pair % 2 == 0, pair % 2 != 0}) {
      Stopwatch watch;
      RETURN_IF_ERROR(work(with));
      seconds[with ? 1 : 0] = watch.Lap();
    }
    without.push_back(seconds[0]);
    added.push_back(seconds[1] - seconds[0]);
  }
  std::ranges::sort(without);
  std::ranges::sort(added);
  return Pair{without[pairs / 2], added[pairs / 2]};
}

absl::StatusOr<Pair> TimeUpdateNorm(const ModelState& state, Device& device, int pairs) {
  const int64_t bytes = device.WorkspaceBytes({.largest_scan = LargestTrainedGroup(state.table())});
  ASSIGN_OR_RETURN(const Buffer workspace, device.Allocate(bytes, Memory::kDevice));
  ASSIGN_OR_RETURN(const auto stream, device.NewStream({workspace.get(), DType::kByte, 1, bytes}));
  return TimePairs(pairs, [&](bool with) {
    for (int unit = 0; unit < state.units(); ++unit) {
      const std::vector<op::Segment>& segments = state.InShard(Role::kMaster, unit).segments;
      std::vector<double> sums(segments.size());
      stream->Run(op::Update{
          .gradients = state.Shard(Role::kGradients, unit),
          .segments = segments,
          .master = state.Shard(Role::kMaster, unit),
          .m = state.Shard(SlotRole(0), unit),
          .v = state.Shard(SlotRole(1), unit),
          .weights = state.has_separate_weights() ? state.Shard(Role::kWeights, unit) : Tensor(),
          .lr = 1e-9,
          .epsilon = 1e-8,
          .count = 1,
          .moved = with ? Tensor(sums.data(), DType::kF64, 1, std::ssize(sums)) : Tensor()});
    }
    return stream->Wait(absl::InfiniteFuture());
  });
}

// The window's test of a step, and the norm that is added to the row before.
absl::StatusOr<Pair> TimeCoordinator(const v1::ResolvedJob& job, v1::StepRecord row,
                                     const RunFolder& folder) {
  ASSIGN_OR_RETURN(Record record, Record::OpenToWrite(folder));
  ASSIGN_OR_RETURN(Window window, Window::Read(job, record.reader(), 0));
  return TimePairs(1001, [&](bool with) {
    const int64_t before = row.decision().step();
    row.mutable_decision()->set_step(before + 1);
    if (!with) return record.Write("", {.step = row});
    window.Add(row);
    row.set_outlier(window.loss().mean + window.log_norm().mean > 1e9);
    return record.Write("", {.step = row, .update_norm = Writes::UpdateNorm{before, 1}});
  });
}

absl::StatusOr<int> Main(std::span<char*> words) {
  std::string job_file, folder;
  std::vector<std::string> overrides;
  int pairs = 0;
  CommandLine line("watch-cost", "Times what watching adds to a step.", words);
  line.AddArgument("JOB", &job_file);
  line.AddArgument("FOLDER", &folder);
  line.AddNumber("pairs", 1, 1000, &pairs, "of steps").Required();
  line.AddList("set", "KEY=VALUE", &overrides, "override a key of the job");
  RETURN_IF_ERROR(line.Parse());
  ASSIGN_OR_RETURN(const v1::ResolvedJob job, ResolveJob(job_file, overrides));
  const std::unique_ptr<Device> device = cpu::NewDevice(cpu::UsableCores());
  ASSIGN_OR_RETURN(const std::unique_ptr<Trainer> trainer,
                   Trainer::Create(job, ArchitectureOf(job.model()), 0, *device));
  RETURN_IF_ERROR(trainer->JoinGroups(Groups()));
  RETURN_IF_ERROR(trainer->LoadInitialWeights());

  const Scaler scaler(job.spec().loss_scale(), job.spec().precision());
  v1::StepRecord row = BeforeFirstStep(scaler);
  v1::Vote vote;
  const auto step = [&](bool probe) -> absl::Status {
    v1::StepOrder order;
    order.set_step(row.decision().step() + 1);
    order.set_loss_scale(row.scaler().scale());
    order.set_probe(probe);
    order.set_sample_losses(probe);
    ASSIGN_OR_RETURN(vote, trainer->ComputeVote(order));
    row = Decide(job.spec(), scaler, row, {&vote, 1});
    trainer->Apply(row.decision());
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(step(/*probe=*/true));
  ASSIGN_OR_RETURN(const Pair probe, TimePairs(pairs, step));
  ASSIGN_OR_RETURN(const Pair update, TimeUpdateNorm(trainer->state(), *device, 3 * pairs));
  ASSIGN_OR_RETURN(const Pair coordinator, TimeCoordinator(job, row, {folder}));
  std::cout << absl::StreamFormat(
                   R"({"step": %g, "probe": %g, "update_norm": %g, "coordinator": %g})",
                   probe.without, probe.added, update.added, coordinator.added)
            << "\n";
  return kExitDone;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::Conclude(lockstep::Main(std::span(argv, argc)));
}
