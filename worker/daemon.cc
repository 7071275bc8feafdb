#include "worker/daemon.h"

#include <netdb.h>
#include <sys/socket.h>

#include "absl/strings/strip.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/net.h"
#include "base/status_macros.h"
#include "storage/file.h"
#include "worker/backend.h"
#include "worker/link/coordinator_link.h"
#include "worker/link/grpc_channel.h"
#include "worker/trainer.h"

namespace lockstep {
namespace {

// Connecting a datagram socket sends nothing. It only makes the kernel choose a route.
absl::StatusOr<std::string> AddressTowards(const HostPort& peer) {
  const std::string host(absl::StripSuffix(absl::StripPrefix(peer.host, "["), "]"));
  const addrinfo hints = {.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), absl::StrCat(peer.port).c_str(), &hints, &found) != 0)
    found = nullptr;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  for (const addrinfo* one = found; one != nullptr; one = one->ai_next) {
    const Descriptor probe(socket(one->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    sockaddr_storage storage = {};
    auto* local = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof storage;
    char name[NI_MAXHOST];
    if (connect(probe.get(), one->ai_addr, one->ai_addrlen) == 0 &&
        getsockname(probe.get(), local, &size) == 0 &&
        getnameinfo(local, size, name, sizeof name, nullptr, 0, NI_NUMERICHOST) == 0) {
      return name;
    }
  }
  return BadInput("cannot tell which address of this host leads to ", peer.host,
                  ". Name it with --address.");
}

v1::Failure::Kind KindOf(const absl::Status& failure, bool loading_checkpoint) {
  if (loading_checkpoint && absl::IsDataLoss(failure)) return v1::Failure::KIND_DAMAGED_CHECKPOINT;
  if (ClassOf(failure) == ErrorClass::kHost) return v1::Failure::KIND_HOST;
  if (absl::IsAborted(failure) || absl::IsDeadlineExceeded(failure))
    return v1::Failure::KIND_PEER_LOST;
  return ExitCodeOf(failure) == kExitBadInput ? v1::Failure::KIND_BAD_INPUT : v1::Failure::KIND_OWN;
}

// One rank in one generation. The next gets a new device, groups and state, in the same process.
class Generation {
 public:
  Generation(const WorkerOptions& options, const v1::Assignment& assignment, CoordinatorLink& link)
      : options_(options), assignment_(assignment), link_(link) {}

  void Work() {
    const absl::Status failure = Train();
    link_.ReportFailure(KindOf(failure, loading_checkpoint_), failure.message());
    // Freeing device memory waits for the device, which may be waiting for a peer.
    link_.ReleaseGroups();
  }

 private:
  // Only a failure or the generation's end stops it.
  absl::Status Train() {
    RETURN_IF_ERROR(Prepare());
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

  absl::Status Prepare() {
    link_.SetProgress(step_, v1::PHASE_LOADING);
    ASSIGN_OR_RETURN(const std::string address, options_.address.empty()
                                                    ? AddressTowards(options_.coordinator)
                                                    : options_.address);
    ASSIGN_OR_RETURN(backend_, OpenBackend(assignment_, address, link_));
    for (const auto& group : backend_.groups.all()) link_.Watch(group);
    ASSIGN_OR_RETURN(trainer_, Trainer::Create(backend_.job, assignment_.rank(), *backend_.device));
    if (assignment_.arm_bit_flips()) trainer_->ArmBitFlips();
    if (assignment_.checkpoint().empty()) return trainer_->LoadInitialWeights();
    loading_checkpoint_ = true;
    RETURN_IF_ERROR(trainer_->LoadCheckpoint(assignment_.checkpoint(), step_));
    loading_checkpoint_ = false;
    return absl::OkStatus();
  }

  absl::StatusOr<v1::StepOrder> AwaitStep(int64_t round) {
    link_.ReportReady(round, backend_.description, backend_.gpu_choices);
    while (true) {
      link_.SetProgress(step_, v1::PHASE_WAITING);
      ASSIGN_OR_RETURN(const v1::Order order, link_.AwaitOrder());
      if (order.has_checkpoint()) RETURN_IF_ERROR(Save(order.checkpoint()));
      if (order.has_next()) return order.next();
    }
  }

  absl::StatusOr<v1::Decision> RunStep(const v1::StepOrder& order) {
    step_ = order.step();
    link_.SetProgress(step_, v1::PHASE_COMPUTING);
    ASSIGN_OR_RETURN(const v1::Vote vote, order.validate()
                                              ? trainer_->Validate(order, backend_.groups)
                                              : trainer_->ComputeVote(order, backend_.groups));
    ASSIGN_OR_RETURN(v1::Decision decision, link_.Submit(vote));
    if (trainer_->IsSaving()) link_.SetProgress(step_, v1::PHASE_CHECKPOINTING);
    trainer_->Apply(decision);
    if (decision.has_checkpoint()) RETURN_IF_ERROR(Save(decision.checkpoint()));
    return decision;
  }

  absl::Status Save(const v1::CheckpointOrder& order) {
    link_.SetProgress(step_, v1::PHASE_CHECKPOINTING);
    return trainer_->StartCheckpoint(
        order, [this](const v1::ShardReport& report) { link_.ReportShard(report); });
  }

  const WorkerOptions& options_;
  const v1::Assignment& assignment_;
  CoordinatorLink& link_;
  int64_t step_ = assignment_.checkpoint_step();
  bool loading_checkpoint_ = false;
  Backend backend_;
  std::unique_ptr<Trainer> trainer_;
};

}  // namespace

v1::Finish RunWorker(const WorkerOptions& options, const std::atomic<int>& signals) {
  CoordinatorLink link(NewGrpcDialer(options.coordinator, options.credentials),
                       options.connect_timeout, signals);
  while (const std::optional<v1::Assignment> assignment = link.AwaitAssignment())
    Generation(options, *assignment, link).Work();
  return link.AwaitFinish();
}

}  // namespace lockstep
