#include "worker/daemon.h"

#include <memory>
#include <optional>

#include "base/error.h"
#include "base/retry.h"
#include "base/status_macros.h"
#include "checkpoint/checkpoint_storage.h"
#include "job/job_file.h"
#include "kernels/errors.h"
#include "models/family.h"
#include "worker/backend.h"
#include "worker/checkup.h"
#include "worker/collectives/nccl_group.h"
#include "worker/connect_groups.h"
#include "worker/link/beacon.h"
#include "worker/link/coordinator_link.h"
#include "worker/link/grpc_channel.h"
#include "worker/trainer.h"

namespace lockstep {
namespace {

// A generation is one assignment of workers to all the ranks. The coordinator ends it when a worker
// is lost, and begins the next when every rank has a worker again. Groups last for one generation.
// The device and the trainer last for as long as the worker keeps its rank and has no fault itself.
class Worker {
 public:
  Worker(const WorkerOptions& options, CoordinatorLink& link) : options_(options), link_(link) {}

  absl::StatusOr<v1::CheckupResult> TakeCheckup(const v1::Checkup& checkup) {
    const v1::ResolvedJob& job = checkup.job();
    RETURN_IF_ERROR(RequireFamily(job.model()));
    ASSIGN_OR_RETURN(const bool on_gpu, CheckDevice(job.spec()));
    ASSIGN_OR_RETURN(const uint32_t probe, CheckFiles(checkup));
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
    assignment_ = assignment;
    storage_ = CheckpointStorage(assignment.job().spec().checkpoint().dir(),
                                 assignment.job().spec().faults());
    step_ = assignment.checkpoint_step();
    loading_checkpoint_ = false;

    const absl::Status ending = Train();
    // CANCELLED is no failure. It says that the coordinator has ended the generation.
    const bool dismissed = absl::IsCancelled(ending) && link_.GenerationIsOver();
    if (!dismissed)
      link_.ReportFailure(KindOf(ending), ending.message(),
                          IsLasting(ending) || IsOutOfMemory(ending));
    // This aborts the groups. It comes first, since queued work may be waiting for a lost peer.
    link_.ReleaseGroups();
    if (trainer_ != nullptr) trainer_->LeaveGroups();
    const bool ended_elsewhere = dismissed || KindOf(ending) == v1::Failure::KIND_PEER_LOST;
    if (trainer_ == nullptr || !ended_elsewhere) ReleaseDevice();
  }

 private:
  // Never returns OK. A wait on the link fails with CANCELLED when the generation ends.
  absl::Status Train() {
    link_.SetProgress(step_, v1::PHASE_LOADING);
    RETURN_IF_ERROR(Connect());
    RETURN_IF_ERROR(LoadState());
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
    ASSIGN_OR_RETURN(Groups groups, ConnectGroups(backend_, assignment_.rank(), address, link_));
    for (const auto& group : groups.all()) link_.Watch(group);
    if (trainer_ == nullptr) {
      const auto create = [&] {
        return Trainer::Create(backend_.job, ArchitectureOf(model), assignment_.rank(),
                               *backend_.device);
      };
      // The process that held the GPU before may still be exiting.
      ASSIGN_OR_RETURN(trainer_, Retry(RetryPatience(faults), create, IsOutOfMemory));
    }
    trainer_->ArmBitFlips(assignment_.arm_bit_flips());
    return trainer_->JoinGroups(std::move(groups));
  }

  // Every rank goes back to the same checkpoint, and the coordinator repeats the steps since.
  absl::Status LoadState() {
    if (assignment_.checkpoint().empty()) return trainer_->LoadInitialWeights();
    loading_checkpoint_ = true;
    RETURN_IF_ERROR(trainer_->LoadCheckpoint(*storage_, assignment_.checkpoint(), step_,
                                             assignment_.storage_mark()));
    loading_checkpoint_ = false;
    return absl::OkStatus();
  }

  // `round` numbers the last decision that the rank has applied in this generation.
  absl::StatusOr<v1::StepOrder> AwaitStep(int64_t round) {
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
    ASSIGN_OR_RETURN(const v1::Vote vote,
                     order.validate() ? trainer_->Validate(order) : trainer_->ComputeVote(order));
    ASSIGN_OR_RETURN(v1::Decision decision, link_.Submit(vote));
    // The update may have to wait for a checkpoint, and heartbeats should then say so.
    if (trainer_->IsSaving()) link_.SetProgress(step_, v1::PHASE_CHECKPOINTING);
    trainer_->Apply(decision);
    if (decision.has_checkpoint()) RETURN_IF_ERROR(Save(decision.checkpoint()));
    return decision;
  }

  absl::Status Save(const v1::CheckpointOrder& order) {
    link_.SetProgress(step_, v1::PHASE_CHECKPOINTING);
    const auto report = [this](const v1::ShardReport& shard) { link_.ReportShard(shard); };
    return trainer_->StartCheckpoint(*storage_, order, report, assignment_.storage_mark());
  }

  // Tells the coordinator whose fault a failure is, which decides what it does next.
  v1::Failure::Kind KindOf(const absl::Status& failure) const {
    // A collective fails with ABORTED when a peer has gone, and times out when a peer hangs.
    if (absl::IsAborted(failure) || IsStreamTimeout(failure)) return v1::Failure::KIND_PEER_LOST;
    const ErrorClass error_class = ClassOf(failure);
    if (error_class == ErrorClass::kCorruption && loading_checkpoint_)
      return v1::Failure::KIND_DAMAGED_CHECKPOINT;
    // KIND_HOST is narrower than the host's error class. It makes the coordinator wait and see if a
    // peer has died, which explains no fault of a device or a disk. Those are KIND_OWN.
    if (WasRefusedByTheSystem(failure)) return v1::Failure::KIND_HOST;
    return error_class == ErrorClass::kJob ? v1::Failure::KIND_BAD_INPUT : v1::Failure::KIND_OWN;
  }

  bool IsSameWork(const v1::Assignment& next) const {
    return next.rank() == assignment_.rank() &&
           next.local_workers() == assignment_.local_workers() &&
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
  bool loading_checkpoint_ = false;
  Backend backend_;
  std::unique_ptr<Trainer> trainer_;  // Its memory is on the backend's device.
};

}  // namespace

v1::Finish RunWorker(const WorkerOptions& options, const std::atomic<int>& signals) {
  CoordinatorLink link(NewGrpcDialer(options.coordinator, options.credentials),
                       options.connect_timeout, signals);
  Worker worker(options, link);
  const auto examine = [&](const v1::Checkup& checkup) { return worker.TakeCheckup(checkup); };
  while (const std::optional<v1::Assignment> assignment = link.AwaitAssignment(examine))
    worker.ServeGeneration(*assignment);
  return link.AwaitFinish();
}

}  // namespace lockstep
