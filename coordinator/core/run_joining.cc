// The part of Run that takes a worker from its join, through its checkup, to its rank.
#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "coordinator/core/names.h"
#include "coordinator/core/run.h"
#include "job/job_version.h"
#include "job/protocol.h"

namespace lockstep {

// `generation` is the last one for which the worker has received an assignment.
void Run::OnJoin(StreamId stream, const v1::Join& join, uint64_t generation) {
  if (members_.FindByStream(stream) != nullptr) return;
  if (join.has_client()) {
    return outbox_.TellToExit(stream,
                              "the coordinator's job is one for Lockstep's own workers. Give this "
                              "program a coordinator whose job has workload: external.");
  }
  if (const std::string why = members_.ReasonToRefuse(join, run_id_); !why.empty())
    return outbox_.TellToExit(stream, "the coordinator refused this worker: " + why);
  if (const std::optional<std::string> why = ReasonToRefuseRelease(join)) {
    const std::string what =
        absl::StrCat("refused a worker on ", DescribePlace(join.host(), join.node()), ": ", *why);
    events_.AddNotice(what);
    if (phase_ == RunPhase::kWaitingForWorkers)
      hosts_.Add(join.host(), what, /*lasting=*/false, clock_.now());
    return outbox_.TellToExit(stream, "the coordinator refused this worker: " + *why);
  }
  const Member* known = members_.FindByIncarnation(join.incarnation());
  if (known != nullptr && known->stream) {
    // Of two streams of one worker, the one that it opened later stays.
    if (join.attempt() < known->identity.attempt()) return outbox_.HangUp(stream);
    outbox_.HangUp(*known->stream);
  }

  const Member& member = members_.Attach(stream, join, clock_.now());
  if (phase_ == RunPhase::kEnded) {
    *outbox_.To(stream).mutable_finish() = *finish_;
    return;
  }
  v1::Welcome& welcome = *outbox_.To(stream).mutable_welcome();
  *welcome.mutable_faults() = spec().faults();
  *welcome.mutable_version() = OwnVersion();
  if (known == nullptr)
    *events_.Add(v1::Event::KIND_JOIN, member.Name() + " joined").mutable_worker() = join;
  // While it had no stream, the worker may have missed its dismissal or its assignment.
  if (!member.rank) {
    Dismiss({stream});
  } else if (generation != members_.generation()) {
    SendAssignment(member);
  }
}

std::optional<std::string> Run::ReasonToRefuseRelease(const v1::Join& join) const {
  if (std::optional<std::string> why = ReasonNotToPair(OwnVersion(), join.version())) return why;
  const auto too_old_for = [&](std::string_view what) {
    return absl::StrCat("its release ", ReleaseOf(join.version()), " is too old for ", what,
                        ". Give the workers the coordinator's release ", kRelease);
  };
  if (std::max(join.job_version(), 1) < VersionOf(job_))
    return too_old_for("this job's model family, schedule, layout or storage");
  // Only the first release names no job version. Its GPU kernels add in another order.
  const bool on_gpus = spec().device() == v1::DEVICE_CUDA || steps_.gpu_choices().micro() > 0;
  const bool is_new = members_.FindByIncarnation(join.incarnation()) == nullptr;
  if (join.job_version() == 0 && on_gpus && !job_.first_gpu_arithmetic() && is_new)
    return too_old_for("this run's GPU kernels, and would compute other bits");
  return std::nullopt;
}

void Run::OnStreamClosed(StreamId stream) {
  const Member* member = members_.FindByStream(stream);
  if (member == nullptr || exit_) return;
  if (member->rank) {
    // After the end, a stream closes because its worker has been sent the outcome.
    if (phase_ == RunPhase::kEnded) members_.MarkLeaving(*member);
    return members_.Detach(*member, clock_.now());
  }
  if (phase_ != RunPhase::kEnded) events_.AddWorkerLost(*member, v1::CAUSE_WORKER_LOST, "is gone");
  survivors_.OnStreamClosed(*member);
  members_.Remove(*member);
}

void Run::AskForCheckups() {
  if (giving_up_) return;  // A survivor that failed one would exit before its rescue.
  if (!storage_open_ || members_.connected() == std::ssize(members_.holders()) - members_.absent())
    return;
  std::vector<const Member*> unasked = members_.Everyone();
  std::erase_if(unasked,
                [](const Member* one) { return one->fitness != Member::Fitness::kUnasked; });
  if (unasked.empty()) return;
  v1::Checkup& checkup = *outbox_.To(StreamsOf(unasked)).mutable_checkup();
  checkup.set_number(checkup_number_);
  *checkup.mutable_job() = job_;
  checkup.set_storage_mark(storage_mark_);
  for (const Member* member : unasked) members_.MarkAsked(*member, clock_.now());
}

void Run::OnCheckup(const Member& member, const v1::CheckupResult& result) {
  if (member.fitness != Member::Fitness::kAsked || result.number() != checkup_number_) return;
  if (!result.has_passed())
    return Reject(member, "cannot run the job: " + result.failed().message(),
                  result.failed().lasting());
  if (result.probe() == 0) return members_.MarkFit(member, result.passed());
  effects_.inspections.emplace_back(ProbeSearch{member.identity.incarnation(), result});
}

void Run::Dismiss(std::vector<StreamId> streams) {
  *outbox_.To(std::move(streams)).mutable_dismissal()->mutable_decision() = steps_.last_decision();
}

void Run::SendAssignment(const Member& holder) {
  v1::Assignment& assignment = *outbox_.To(*holder.stream).mutable_assignment();
  *assignment.mutable_job() = job_;
  assignment.set_run_id(run_id_);
  assignment.set_storage_mark(storage_mark_);
  assignment.set_rank(*holder.rank);
  assignment.set_local_rank(holder.identity.local_rank());
  assignment.set_local_workers(members_.RanksOnHostOf(holder));
  assignment.set_arm_bit_flips(!events_.HasHappened(v1::Event::KIND_AUDIT_FAILED));
  // Until the run has a step to repeat, the ranks are free to choose anew.
  if (steps_.head().decision().step() > 0 || steps_.steps_ever_decided() > 0)
    *assignment.mutable_gpu_choices() = steps_.gpu_choices();
  const v1::Membership& generation = members_.stored();
  assignment.set_data(members_.layout().data());
  *assignment.mutable_state() = generation.state();
  if (generation.has_healing()) {
    assignment.mutable_healing()->set_step(generation.healing().step());
    for (const v1::Healing::Transfer& transfer : generation.healing().transfers()) {
      if (transfer.source() == holder.rank || transfer.receiver() == holder.rank)
        *assignment.mutable_healing()->add_transfers() = transfer;
    }
  }
  if (members_.loaded().name().empty()) return;
  assignment.set_checkpoint(checkpoints_.FolderOf(members_.loaded().name()));
  assignment.set_checkpoint_step(members_.loaded().step());
}

void Run::FinishLoading() {
  if (phase_ != RunPhase::kLoading || !generation_.all_ready()) return;
  const v1::Ready& ready = generation_.ready_of_rank_zero();
  steps_.MarkStarted(ready);
  survivors_.Trust(members_.stored().state());
  bad_copies_ = 0;
  if (HasJustRolledBack()) checkpoints_.PruneUnlisted(members_.generation(), effects_);
  events_.AddRanksReady(ready.device(), recovery_.Finish());
  BecomeIdle();
  partitions_.Calibrate();
}

}  // namespace lockstep
