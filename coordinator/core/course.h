// The sequence of steps: new ones, and in catch-up the recorded ones again.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "absl/status/statusor.h"
#include "coordinator/core/effects.h"
#include "coordinator/core/scaler.h"

namespace lockstep {

// Reads a row of the record, which has all but the newest Writes.
using StepReader = std::function<absl::StatusOr<v1::StepRecord>(int64_t step)>;

// The row that stands in for a checkpoint's step.
v1::StepRecord StandingAt(const v1::Checkpoint& checkpoint);

// Moves the head, the cursor and the steps' totals of a RunState, which must outlive it.
class Course {
 public:
  enum class Verdict : uint8_t {
    kNew,
    kValidated,
    kRedone,    // The votes agree with the record, whose decision stands.
    kMismatch,  // They do not. The rows from that step on are superseded, and it is open again.
  };

  Course(const v1::ResolvedJob& job, v1::RunState& state, StepReader read);

  // A new generation begins from a checkpoint, or with none from the initial weights.
  absl::Status BeginAt(const std::optional<v1::Checkpoint>& checkpoint);

  // The step whose state the ranks have. Recorded skips are passed over.
  int64_t position() const { return state_.cursor().at().decision().step(); }
  bool at_end() const { return position() >= spec_.steps() && !validation_due(); }
  bool validation_due() const;
  bool catching_up() const { return state_.cursor().has_expected(); }
  int64_t updates_behind() const;
  bool diverged() const { return !catching_up() && scaler_.Diverged(state_.head().scaler()); }

  const std::vector<std::string>& tensors() const { return tensors_; }  // By id.

  // The step that the ranks have been told to compute, or null.
  const v1::StepOrder* open() const;
  v1::StepOrder Next() const;

  // Settles the open step from a vote of each rank, in rank order. The cursor gets the decision,
  // with no orders yet.
  absl::StatusOr<Verdict> Settle(std::span<const v1::Vote> votes, double seconds, Writes& writes);

 private:
  absl::Status MoveTo(v1::StepRecord step);
  void Count(const v1::StepRecord& step);

  const v1::JobSpec& spec_;
  const Scaler scaler_;
  v1::RunState& state_;
  const StepReader read_;
  std::vector<std::string> tensors_;
};

}  // namespace lockstep
