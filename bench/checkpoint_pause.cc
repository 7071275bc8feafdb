// Trains on one CPU rank with a checkpoint now and then, and prints what each cost as JSON.
#include <future>
#include <iostream>

#include "absl/strings/str_format.h"
#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "bench/stopwatch.h"
#include "coordinator/core/decide.h"
#include "job/resolve.h"
#include "kernels/cpu/device.h"
#include "models/family.h"
#include "storage/local_storage.h"
#include "worker/trainer.h"

namespace lockstep {
namespace {

constexpr int kCheckpoints = 5;

class Solo {
 public:
  Solo(const v1::JobSpec& spec, Trainer& trainer) : spec_(spec), trainer_(trainer) {}

  // Returns how long the update had to wait for the checkpoint's writer.
  absl::StatusOr<double> Step() {
    v1::StepOrder order;
    order.set_step(last_.decision().step() + 1);
    order.set_loss_scale(last_.scaler().scale());
    ASSIGN_OR_RETURN(const v1::Vote vote, trainer_.ComputeVote(order));
    last_ = Decide(spec_, scaler_, last_, {&vote, 1});
    Stopwatch watch;
    while (trainer_.IsSaving()) std::this_thread::yield();
    const double waited = watch.Lap();
    trainer_.Apply(last_.decision());
    return waited;
  }

 private:
  const v1::JobSpec& spec_;
  Trainer& trainer_;
  const Scaler scaler_{spec_.loss_scale(), spec_.precision()};
  v1::StepRecord last_ = BeforeFirstStep(scaler_);
};

absl::StatusOr<int> Main(std::span<char*> words) {
  std::string job_file, folder;
  std::vector<std::string> overrides;
  CommandLine line("checkpoint-pause",
                   "Times the pause for a checkpoint, and what the next step loses.", words);
  line.AddArgument("JOB", &job_file);
  line.AddArgument("FOLDER", &folder);
  line.AddList("set", "KEY=VALUE", &overrides, "override a key of the job");
  RETURN_IF_ERROR(line.Parse());
  ASSIGN_OR_RETURN(const v1::ResolvedJob job, ResolveJob(job_file, overrides));
  const std::unique_ptr<Device> device = cpu::NewDevice(cpu::UsableCores());
  ASSIGN_OR_RETURN(const std::unique_ptr<Trainer> trainer,
                   Trainer::Create(job, ArchitectureOf(job.model()), 0, *device));
  RETURN_IF_ERROR(trainer->JoinGroups(Groups()));
  RETURN_IF_ERROR(trainer->LoadInitialWeights());
  Solo solo(job.spec(), *trainer);
  RETURN_IF_ERROR(solo.Step().status());

  std::vector<double> pauses, losses;
  for (int number = 0; number < kCheckpoints; ++number) {
    Stopwatch watch;
    RETURN_IF_ERROR(solo.Step().status());
    const double plain_step = watch.Lap();
    v1::CheckpointOrder order;
    order.set_folder(absl::StrCat(folder, "/", number));
    const auto report = std::make_shared<std::promise<v1::ShardReport>>();
    RETURN_IF_ERROR(trainer->StartCheckpoint(
        LocalStorage(), order, [report](const v1::ShardReport& done) { report->set_value(done); }));
    const double starting = watch.Lap();
    ASSIGN_OR_RETURN(const double waiting, solo.Step());
    pauses.push_back(starting + waiting);
    losses.push_back(starting + watch.Lap() - plain_step);
    if (const v1::ShardReport done = report->get_future().get(); done.has_error())
      return absl::UnavailableError(done.error());
  }
  std::cout << absl::StreamFormat(R"({"pauses": %s, "losses": %s})", JsonList(pauses),
                                  JsonList(losses))
            << "\n";
  return kExitDone;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::Conclude(lockstep::Main(std::span(argv, argc)));
}
