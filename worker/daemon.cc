#include "worker/daemon.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "base/error.h"
#include "base/retry.h"
#include "base/status_macros.h"
#include "checkpoint/checkpoint_storage.h"
#include "job/job_file.h"
#include "job/protocol.h"
#include "kernels/errors.h"
#include "models/family.h"
#include "worker/backend.h"
#include "worker/checkup.h"
#include "worker/collectives/nccl_group.h"
#include "worker/connect_groups.h"
#include "worker/link/beacon.h"
#include "worker/link/coordinator_link.h"
#include "worker/link/grpc_channel.h"
#include "worker/survivor.h"
#include "worker/trainer.h"

namespace lockstep {
namespace {

// A generation is one assignment of workers to all the ranks. The coordinator ends it when a worker
// is lost, and begins the next when every rank has a worker again. Groups last for one generation.
// The device and the trainer last for as long as the worker keeps its rank and has no fault itself.
// The state outlives even those, so that a new trainer can take it over after a resize.
class Worker final : public StateKeeper {
 public:
  Worker(const WorkerOptions& options, CoordinatorLink& link) : options_(options), link_(link) {}

  absl::StatusOr<v1::CheckupResult> TakeCheckup(const v1::Checkup& checkup) {
    const v1::ResolvedJob& job = checkup.job();
    RETURN_IF_ERROR(RequireFamily(job.model()));
    ASSIGN_OR_RETURN(const bool on_gpu, CheckDevice(job.spec()));
    ASSIGN_OR_RETURN(const uint32_t probe, CheckFiles(checkup, [this] { link_.NoteProgress(); }));
    ASSIGN_OR_RETURN(const std::string address, AddressForPeers(job.spec().faults()));
    if (beacon_ == nullptr) {
      ASSIGN_OR_RETURN(beacon_, Beacon::Listen(address));
    }
    v1::CheckupResult result;
    result.set_probe(probe);
    *result.mutable_passed() = beacon_->place();
    result.mutable_passed()->set_carries_collectives(!on_gpu);
    return result;
  }

  // Returns once the generation is over, or this rank has failed in it.
  void ServeGeneration(const v1::Assignment& assignment) {
    if (!IsSameWork(assignment)) ReleaseDevice();
    if (!assignment.has_healing() || IncomingTransfer(assignment) != nullptr) survivor_.Forget();
    assignment_ = assignment;
    storage_ = CheckpointStorage(assignment.job().spec().checkpoint().dir(),
                                 assignment.job().spec().faults());
    step_ = assignment.has_healing() ? assignment.healing().step() : assignment.checkpoint_step();
    kind_of_corruption_ = v1::Failure::KIND_OWN;

    const absl::Status ending = Train();
    const v1::Failure::Kind kind = KindOf(ending);
    // CANCELLED is no failure. It says that the coordinator has ended the generation.
    const bool dismissed = absl::IsCancelled(ending) && link_.GenerationIsOver();
    if (!dismissed)
      link_.ReportFailure(kind, ending.message(), IsLasting(ending) || IsOutOfMemory(ending));
    // This aborts the groups. It comes first, since queued work may be waiting for a lost peer.
    link_.ReleaseGroups();
    if (trainer_ != nullptr) {
      trainer_->LeaveGroups();
      survivor_.SetLastUpdate(trainer_->LastUpdate());
    }
    if (backend_.gpu != nullptr) backend_.gpu->SetPeers(nullptr);  // They would fail every wait.

    const bool ended_elsewhere = dismissed || kind == v1::Failure::KIND_PEER_LOST;
    const bool sound = ended_elsewhere || kind == v1::Failure::KIND_HOST;
    if (!sound || (!dismissed && AbortMaySpoilState())) survivor_.Forget();
    if (trainer_ == nullptr || !ended_elsewhere) ReleaseDevice();
  }

  v1::Holding TakeStock(const v1::Decision& missed) override {
    if (missed.apply() && trainer_ != nullptr && trainer_->ApplyAlone(missed).ok()) {
      survivor_.OnApplied(missed);
      survivor_.SetLastUpdate(trainer_->LastUpdate());
    } else if (missed.apply()) {
      survivor_.Forget();
      ReleaseDevice();
    }
    return survivor_.TakeStock();
  }

  v1::ShardReport WriteRescue(const v1::Rescue& rescue, Interrupted interrupted) override {
    link_.SetProgress(step_, v1::PHASE_CHECKPOINTING);
    return ReportOn(rescue.checkpoint(),
                    survivor_.Rescue(rescue, *storage_, assignment_.storage_mark(), interrupted));
  }

 private:
  // The time until the result is destroyed counts as held up by a checkpoint.
  auto TimeSaving() {
    return absl::Cleanup([this, begun = absl::Now()] {
      saving_ += std::max(absl::Now() - begun, absl::ZeroDuration());
    });
  }

  // Never returns OK. A wait on the link fails with CANCELLED when the generation ends.
  absl::Status Train() {
    link_.SetProgress(step_, v1::PHASE_LOADING);
    RETURN_IF_ERROR(Connect());
    RETURN_IF_ERROR(assignment_.has_healing() ? Heal() : LoadState());
    // A decision carries the order for the next step, unless the run pauses or ends there.
    for (int64_t round = 0;;) {
      ASSIGN_OR_RETURN(v1::StepOrder order, AwaitStep(round));
      for (bool more = true; more;) {
        ASSIGN_OR_RETURN(const v1::Decision decision, RunStep(order));
        round = decision.round();
        more = decision.has_next();
        order = decision.next();
      }
    }
  }

  static absl::Status RequireFamily(const v1::ModelConfig& model) {
    if (FamilyOf(model) != nullptr) return absl::OkStatus();
    return HostError("this worker's release has no model family ", model.family_name(),
                     ". Upgrade it to the coordinator's release.");
  }

  // It is looked up once, so a name server that fails later costs nothing.
  absl::StatusOr<std::string> AddressForPeers(const v1::FaultSpec& faults) {
    if (address_.empty()) {
      ASSIGN_OR_RETURN(address_, Retry(RetryPatience(faults),
                                       [&] { return AddressTowards(options_.coordinator); }));
    }
    return address_;
  }

  absl::Status Connect() {
    const v1::ModelConfig& model = assignment_.job().model();
    const v1::FaultSpec& faults = assignment_.job().spec().faults();
    RETURN_IF_ERROR(RequireFamily(model));
    ASSIGN_OR_RETURN(const std::string address, AddressForPeers(faults));
    RETURN_IF_ERROR(SettleBackend(assignment_, link_, [this] { trainer_.reset(); }, backend_));
    if (assignment_.has_healing() && IncomingTransfer(assignment_) == nullptr &&
        !survivor_.Holds(assignment_, backend_)) {
      kind_of_corruption_ = v1::Failure::KIND_BAD_COPY;
      return CorruptionError("it no longer has its state on the device that it is to use");
    }
    ASSIGN_OR_RETURN(Groups groups, ConnectGroups(backend_, assignment_.rank(), address, link_));
    for (const auto& group : groups.all()) link_.Watch(group);
    if (trainer_ == nullptr) {
      const auto create = [&] {
        return Trainer::Create(backend_.job, ArchitectureOf(model), assignment_.rank(),
                               *backend_.device, survivor_.memory());
      };
      // The process that held the GPU before may still be exiting.
      ASSIGN_OR_RETURN(trainer_, Retry(RetryPatience(faults), create, IsOutOfMemory));
    }
    trainer_->ArmBitFlips(assignment_.arm_bit_flips());
    return trainer_->JoinGroups(std::move(groups));
  }

  // The ranks that have the state send it to those that lack it, and none reads a file.
  absl::Status Heal() {
    link_.SetProgress(step_, v1::PHASE_HEALING);
    RETURN_IF_ERROR(trainer_->Heal(assignment_.healing()));
    survivor_.Keep(assignment_, *trainer_, backend_);
    const v1::Healing::Transfer* incoming = IncomingTransfer(assignment_);
    if (incoming == nullptr) return absl::OkStatus();
    kind_of_corruption_ = v1::Failure::KIND_BAD_COPY;
    RETURN_IF_ERROR(WithContext(survivor_.Verify(incoming->crc32c()),
                                absl::StrCat("the state that rank ", incoming->source(), " sent")));
    kind_of_corruption_ = v1::Failure::KIND_OWN;
    return absl::OkStatus();
  }

  // Every rank goes back to the same checkpoint, and the coordinator repeats the steps since.
  absl::Status LoadState() {
    if (assignment_.checkpoint().empty()) {
      RETURN_IF_ERROR(trainer_->LoadInitialWeights(ThreadsOf(assignment_)));
    } else {
      kind_of_corruption_ = v1::Failure::KIND_DAMAGED_CHECKPOINT;
      RETURN_IF_ERROR(trainer_->LoadCheckpoint(*storage_, assignment_.checkpoint(), step_,
                                               assignment_.storage_mark()));
      kind_of_corruption_ = v1::Failure::KIND_OWN;
    }
    survivor_.Keep(assignment_, *trainer_, backend_);
    return absl::OkStatus();
  }

  // `round` numbers the last decision that the rank has applied in this generation.
  absl::StatusOr<v1::StepOrder> AwaitStep(int64_t round) {
    saving_ = absl::ZeroDuration();
    link_.ReportReady(round, backend_.description, backend_.gpu_choices);
    while (true) {
      link_.SetProgress(step_, v1::PHASE_WAITING);
      ASSIGN_OR_RETURN(const v1::Order order, link_.AwaitOrder());
      if (order.has_checkpoint()) RETURN_IF_ERROR(Save(order.checkpoint()));
      if (order.has_next()) return order.next();
    }
  }

  // One step: compute a vote, wait for the decision on all ranks' votes, and apply it.
  absl::StatusOr<v1::Decision> RunStep(const v1::StepOrder& order) {
    step_ = order.step();
    link_.SetProgress(step_, v1::PHASE_COMPUTING);
    survivor_.OnStepBegun();
    ASSIGN_OR_RETURN(v1::Vote vote,
                     order.validate() ? trainer_->Validate(order) : trainer_->ComputeVote(order));
    vote.set_saving_seconds(absl::ToDoubleSeconds(std::exchange(saving_, absl::ZeroDuration())));
    ASSIGN_OR_RETURN(v1::Decision decision, link_.Submit(vote));
    // The update may have to wait for a checkpoint, and heartbeats should then say so.
    if (decision.apply() && trainer_->IsSaving()) {
      link_.SetProgress(step_, v1::PHASE_CHECKPOINTING);
      const auto timer = TimeSaving();
      trainer_->WaitForCheckpointWriter();
    }
    trainer_->Apply(decision);
    survivor_.OnApplied(decision);
    if (decision.has_checkpoint()) {
      const auto timer = TimeSaving();
      RETURN_IF_ERROR(Save(decision.checkpoint()));
    }
    return decision;
  }

  absl::Status Save(const v1::CheckpointOrder& order) {
    link_.SetProgress(step_, v1::PHASE_CHECKPOINTING);
    const auto report = [this](const v1::ShardReport& shard) { link_.ReportShard(shard); };
    // This waits for the shard before, which may be slow. Each call to its storage has a deadline.
    return link_.Unwatched([&] {
      return trainer_->StartCheckpoint(*storage_, order, report, assignment_.storage_mark());
    });
  }

  // Tells the coordinator whose fault a failure is, which decides what it does next.
  v1::Failure::Kind KindOf(const absl::Status& failure) const {
    // A collective fails with ABORTED when a peer has gone, and times out when a peer hangs.
    if (absl::IsAborted(failure) || IsStreamTimeout(failure)) return v1::Failure::KIND_PEER_LOST;
    const ErrorClass error_class = ClassOf(failure);
    if (error_class == ErrorClass::kCorruption) return kind_of_corruption_;
    // KIND_HOST is narrower than the host's error class. It makes the coordinator wait and see if a
    // peer has died, which explains no fault of a device or a disk. Those are KIND_OWN.
    if (WasRefusedByTheSystem(failure)) return v1::Failure::KIND_HOST;
    return error_class == ErrorClass::kJob ? v1::Failure::KIND_BAD_INPUT : v1::Failure::KIND_OWN;
  }

  // In fp32 under ZeRO-1 and 2, the master weights lie inside the buffer of an all-gather. A ring
  // never writes a rank's own part of it, but the algorithms that NCCL may otherwise choose do.
  bool AbortMaySpoilState() const {
    if (trainer_ == nullptr || backend_.gpu == nullptr || backend_.staged) return false;
    const ModelState& state = trainer_->state();
    return !NcclUsesOnlyRings() && !state.has_separate_weights() && state.position().zero > 0 &&
           !state.IsSharded(Role::kWeights);
  }

  bool IsSameWork(const v1::Assignment& next) const {
    return next.rank() == assignment_.rank() && next.data() == assignment_.data() &&
           next.job().SerializeAsString() == assignment_.job().SerializeAsString();
  }

  void ReleaseDevice() {
    trainer_.reset();
    backend_ = Backend();
  }

  const WorkerOptions& options_;
  CoordinatorLink& link_;
  std::string address_ = options_.address;
  std::unique_ptr<Beacon> beacon_;
  std::unique_ptr<Storage> storage_;  // Of the checkpoints.
  v1::Assignment assignment_;
  int64_t step_ = 0;
  // What a checksum that differs would mean just now.
  v1::Failure::Kind kind_of_corruption_ = v1::Failure::KIND_OWN;
  absl::Duration saving_;  // How long checkpoints have held the rank up since its last vote.
  Backend backend_;
  Survivor survivor_;
  std::unique_ptr<Trainer> trainer_;  // Its memory is on the backend's device.
};

}  // namespace

v1::Finish RunWorker(const WorkerOptions& options, const std::atomic<int>& signals) {
  CoordinatorLink link(NewGrpcDialer(options.coordinator, options.credentials),
                       options.connect_timeout, signals, options.link);
  Worker worker(options, link);
  const auto examine = [&](const v1::Checkup& checkup) { return worker.TakeCheckup(checkup); };
  while (std::optional<v1::Assignment> assignment = link.AwaitAssignment(examine, &worker)) {
    KeepFirstArithmetic(*assignment->mutable_job());
    worker.ServeGeneration(*assignment);
  }
  return link.AwaitFinish();
}

}  // namespace lockstep
