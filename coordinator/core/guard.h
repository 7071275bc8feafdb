// The guard decides each new step, after as many rounds as it takes to trust it.
//
// An ordinary step takes one round. With `guard.action: protect`, a suspicious one goes on to an
// inquiry, of which each round is stored, so that it outlasts any process:
//   1. Trials compute it again, also on other replicas, until they show whether a device is wrong.
//      See trials.h. A sampled replay is this part alone.
//   2. A control round computes a recent ordinary batch. If its loss is ordinary, the step's data
//      is at fault, and otherwise the weights are.
//
// A step is also computed again for a probe, and with `loss_scale.on_overflow: retry`.
// docs/guard.md has the rules.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "coordinator/core/membership.h"
#include "coordinator/core/step_log.h"
#include "coordinator/core/trials.h"
#include "coordinator/core/window.h"

namespace lockstep {

struct Finding {
  v1::Diagnosis diagnosis = v1::DIAGNOSIS_NONE;  // With none, it is only a line for the log.
  std::string message;
  std::optional<int> rank;
};

// What the guard makes of one round.
struct Ruling {
  enum Action : uint8_t {
    kGoOn,
    kFence,       // `worker` is faulty. If `sound_step` is set, it may have spoilt the steps since.
    kAskStandby,  // A new generation is to give the rank of Guard::benched() to a standby.
    kPause,
    kRollBack,  // To `sound_step`, passing over the batches since.
    kGiveUp,    // The same is needed, but the run has had its rollbacks.
  };

  std::optional<v1::StepRecord> row;  // Not set: the step is to be computed again.
  std::vector<Finding> findings;
  Action action = kGoOn;
  uint64_t worker = 0;
  std::optional<int64_t> sound_step;
};

class Guard {
 public:
  // Restores the guard from `stored`. The other arguments must outlive it.
  Guard(const v1::ResolvedJob& job, const Membership& members, const StepLog& steps,
        const v1::RunState& stored);

  void SaveTo(v1::RunState& state) const;

  // Adds to the step log's next order what the guard and the drills want of that round.
  v1::StepOrder Complete(v1::StepOrder order);
  // Requires that the open round is on a new step, and one vote from each rank, in rank order. The
  // step log must take the ruling's row. Fails if the record cannot be read.
  absl::StatusOr<Ruling> Review(std::span<const v1::Vote> votes);

  // The job, the weights or the history has changed, so nothing computed so far can be compared.
  void Reset();
  // Call it after Reset(). `by_guard` is false for an operator's rollback.
  void OnRolledBack(int64_t step, bool by_guard);
  void OnResumed() { state_.clear_undecided(); }
  void OnUpdateMeasured(int64_t step, double norm);

  bool inquiring() const { return state_.has_inquiry(); }
  uint64_t benched() const { return state_.inquiry().benched(); }
  int64_t verified_step() const { return state_.verified_step(); }
  int64_t rolled_back_to() const { return state_.rolled_back_to(); }

 private:
  using Votes = std::span<const v1::Vote>;

  // These are in guard.cc.
  v1::StepRecord Propose(Votes votes);
  bool FollowsWildUpdate(const v1::StepRecord& row) const;
  std::string DescribeSuspicion(const v1::StepRecord& row) const;
  bool WantsProbe(const v1::StepRecord& row) const;
  void Watch(v1::StepRecord row, Ruling& ruling);
  bool Retries(const v1::StepRecord& row);
  void Conclude(v1::StepRecord row, Ruling& ruling);
  void ComputeAgain(int rotation);
  void ForgetTrials();
  bool IsSampled(int64_t step) const;
  v1::Trend trend() const;

  // These are in guard_diagnosis.cc.
  absl::Status Protect(Votes votes, Ruling& ruling);
  bool DevicesAreSound(Votes votes, Ruling& ruling);
  bool HoldsRank(const Suspect& one) const;
  bool SameWorkersAsLastTrial() const;
  void Convict(const Suspect& suspect, Ruling& ruling);
  void AskStandbyOrPause(const std::string& doubt, const Suspect& to_replace, Ruling& ruling);
  void Pause(const std::string& message, Ruling& ruling);
  absl::Status OrderControl(Ruling& ruling);
  void ReviewControl(Votes votes, Ruling& ruling);
  const Window::Update& ControlUpdate() const;
  bool ControlLossIsHigh(double loss) const;
  void BlameData(const std::string& evidence, Ruling& ruling);
  void ClearWeights();
  void AcceptNewLevel(Ruling& ruling);
  void BlameWeights(const std::string& evidence, Ruling& ruling);
  void Report(v1::Diagnosis diagnosis, const std::string& message, Ruling& ruling,
              std::optional<int> rank = std::nullopt);
  std::string NamesOf(std::span<const Suspect> suspects) const;

  const v1::GuardSpec& spec() const { return job_.spec().guard(); }
  const v1::StepOrder& order() const { return *steps_.open_round(); }
  v1::Inquiry& inquiry() { return *state_.mutable_inquiry(); }

  const v1::ResolvedJob& job_;
  const Membership& members_;
  const StepLog& steps_;
  v1::GuardState state_;
  v1::Readings readings_;
  int64_t suspicious_steps_;
  int64_t measured_step_ = 0;  // Whose update's norm is in `readings_`, and maybe not yet stored.
  std::optional<Window> window_;  // It is read from the record when it is first needed.
};

}  // namespace lockstep
