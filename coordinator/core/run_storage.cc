// The part of Run that orders and commits checkpoints, and weighs what hosts say of their storage.
#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/error.h"
#include "coordinator/core/retention.h"
#include "coordinator/core/run.h"

namespace lockstep {

bool Run::HoldWantsCheckpoint() const {
  const Hold now = hold();
  return now != Hold::kNone && now != Hold::kResize && now != Hold::kIntervention;
}

// Returns whether a checkpoint is needed apart from those that the schedule plans.
bool Run::NeedsCheckpoint() const {
  return (HoldWantsCheckpoint() || requests_.checkpoint || checkpoints_.owed()) &&
         !position_saved() && !checkpoints_.IsWriting(steps_.position());
}

// A validation need not fall on a planned checkpoint, so one that ranks among the best gets its
// own.
bool Run::IsAmongBest() const {
  const int64_t step = steps_.position();
  const int count = spec().checkpoint().keep_best();
  const bool validated = steps_.at().has_validation_loss() || steps_.validation().step() == step;
  if (count == 0 || !validated || position_saved() || checkpoints_.IsWriting(step)) return false;
  const std::vector<int64_t> ranked =
      RankByValidation(checkpoints_.WholeSteps(step), steps_.reader()).value_or(std::vector{step});
  return std::ranges::count(std::views::take(ranked, count), step) > 0;
}

// While the record cannot say which are the best or healthy, all stay.
std::set<int64_t> Run::StepsToRetain(std::optional<int64_t> new_step) const {
  const std::vector<int64_t> whole = checkpoints_.WholeSteps(new_step);
  return lockstep::StepsToRetain(spec(), whole, guard_.verified_step(), steps_.reader())
      .value_or(std::set(whole.begin(), whole.end()));
}

v1::CheckpointOrder Run::BeginCheckpoint() {
  requests_.checkpoint = false;
  schedule_.OnOrdered(clock_.wall_time());
  return checkpoints_.Begin(steps_.at(), members_.generation());
}

void Run::OnShard(Axis writer, const v1::ShardReport& report) {
  const std::optional<CheckpointTracker::Failure> failed =
      checkpoints_.AddShard(writer, report, members_.generation(), steps_.gpu_choices(), effects_);
  if (failed) OnCheckpointFailed(*failed);
}

void Run::OnManifestWritten(const std::string& name, const absl::Status& result) {
  const v1::Checkpoint* pending = checkpoints_.FindPending(name);
  if (pending == nullptr || exit_) return;
  if (!result.ok()) return OnCheckpointFailed(checkpoints_.FailureOfCommit(name, result));
  const int64_t step = pending->step();
  checkpoints_.Commit(name, clock_.wall_time(), StepsToRetain(step), effects_);
  schedule_.OnCommitted(clock_.wall_time());
  storage_usable_ = true;
  hosts_.OnCheckpointCommitted();
  recovery_.ResetFailures();
  const std::string what =
      absl::StrCat("checkpoint of step ", step, " in ", checkpoints_.FolderOf(name));
  events_.Add(v1::Event::KIND_CHECKPOINT, what).set_step(step);
}

void Run::OnCheckpointFailed(const CheckpointTracker::Failure& failed) {
  const int64_t step = checkpoints_.FindPending(failed.name)->step();
  checkpoints_.Abandon(failed.name, effects_);
  schedule_.OnFailed(clock_.wall_time());
  std::string what = absl::StrCat("the checkpoint of step ", step,
                                  " failed: ", absl::StripSuffix(failed.status.message(), "."));
  if (phase_ != RunPhase::kStepping && step == steps_.position())
    checkpoints_.BackOff(what, clock_.now());
  what += ".";
  // A drain that has a grace period does not wait for a second try.
  const bool hurried = drain_deadline_ && *drain_deadline_ != absl::InfiniteFuture();
  const bool trains = ranks_have_state() && !HoldWantsCheckpoint();
  if (!hurried && !giving_up_) what += trains ? " Training goes on." : " It will be tried again.";
  events_.Add(v1::Event::KIND_CHECKPOINT_FAILED, what).set_step(step);

  // No other worker could do better, and these may have the only copy of the state.
  if (!ranks_have_state() || !storage_open_ || !storage_usable_)
    return hosts_.ForgetFailedCheckpoints();
  if (const Member* culprit = hosts_.AddFailedCheckpoint(failed.reports)) {
    const v1::ShardReport& own = failed.reports.at(*culprit->rank);
    SetAside(culprit->identity.host());
    Reject(*culprit, "cannot write checkpoints: " + own.error(), own.lost_storage());
  }
}

void Run::OnStorageSeen(bool usable) {
  storage_usable_ = usable;
  if (usable) hosts_.OnCoordinatorWrote();
}

void Run::OnInspected(const Inspection& inspection, const absl::Status& found) {
  if (phase_ == RunPhase::kEnded || exit_) return;
  if (const auto* search = std::get_if<ProbeSearch>(&inspection))
    return OnProbeSought(*search, found);
  OnDamageChecked(std::get<DamageCheck>(inspection), found);
}

// A worker is not kept out because the coordinator cannot see, and if its host has trained, the
// coordinator's view is as likely to have gone stale. Each commit looks again.
void Run::OnProbeSought(const ProbeSearch& search, const absl::Status& found) {
  const Member* member = members_.FindByIncarnation(search.worker);
  if (member == nullptr || member->fitness != Member::Fitness::kAsked ||
      search.checkup.number() != checkup_number_)
    return;
  if (ClassOf(found) != ErrorClass::kCorruption || members_.HostHasTrained(*member))
    return members_.MarkFit(*member, search.checkup.passed());
  Reject(*member, absl::StrCat("cannot run the job: ", found.message()), /*lasting=*/true);
}

void Run::OnDamageChecked(const DamageCheck& check, const absl::Status& found) {
  checking_damage_ = false;
  const int64_t step = check.checkpoint.step();
  if (ClassOf(found) == ErrorClass::kCorruption) {
    checkpoints_.MarkDamaged(check.checkpoint.name(), check.complaint);
    const std::string what =
        absl::StrCat("cannot use the checkpoint of step ", step, ": ", check.complaint);
    return events_.Add(v1::Event::KIND_CHECKPOINT_DAMAGED, what).set_step(step);
  }
  if (checkpoints_.Dispute(check.checkpoint.name(), check.complaint)) {
    return events_.AddNotice(absl::StrCat("passing over the checkpoint of step ", step,
                                          ", which workers cannot read: ", check.complaint));
  }
  const std::string how =
      absl::StrCat("cannot read the checkpoint of step ", step, ", which the coordinator ",
                   found.ok() ? "finds whole. Check the storage on that host, which says: "
                              : "could not check: ",
                   found.ok() ? std::string_view(check.complaint) : found.message());
  const std::string what = absl::StrCat(Member{check.worker}.Name(), " ", how);
  const Member* member = members_.FindByIncarnation(check.worker.incarnation());
  if (found.ok() && member != nullptr) {
    Reject(*member, how, /*lasting=*/false);
  } else {
    events_.AddNotice(what);
  }
  CountFailure(what);
}

}  // namespace lockstep
