#include "coordinator/core/failure_detector.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace lockstep {
namespace {

constexpr absl::Duration kCheckPeriod = absl::Milliseconds(20);
// The stream of a process that died closes within this time of its peers' noticing.
constexpr absl::Duration kWaitForCause = absl::Seconds(2);

}  // namespace

FailureDetector::FailureDetector(const Membership& members, const RunClock& clock,
                                 absl::Duration heartbeat_timeout)
    : members_(members),
      clock_(clock),
      heartbeat_timeout_(heartbeat_timeout),
      next_check_(clock.now()) {}

void FailureDetector::ReportLostPeer(std::string message) {
  if (!broken_) broken_ = {clock_.now() + kWaitForCause, std::move(message)};
}

// This report replaces one of a lost peer, which the other ranks send as a result of it. The wait
// is longer, because a peer's host that died looks the same, and shows only as missing heartbeats.
void FailureDetector::ReportBadHost(int rank, std::string message) {
  if (broken_ && broken_->rank_on_bad_host) return;
  broken_ = {clock_.now() + heartbeat_timeout_ + kWaitForCause, std::move(message), rank};
}

bool FailureDetector::TakeCheckDue() {
  if (clock_.now() < next_check_ && !broken_) return false;
  next_check_ = clock_.now() + kCheckPeriod;
  return true;
}

// A closed stream alone does not end a generation, since the worker may only have lost its
// connection, and still has its state. If no case here applies, the run waits for it until
// FindSilentMember() names it.
std::optional<Absence> FailureDetector::FindHolderToReplace(bool state_saved,
                                                            bool rescue_wanted) const {
  if (members_.absent() == 0) return std::nullopt;
  const bool replaceable = members_.CanFillRanks();
  for (const Member* holder : members_.holders()) {
    if (holder->stream) continue;
    // This coordinator has never heard from the holder, and the ranks were idle on a checkpoint. A
    // drain of all processes leaves just that behind, and to replace the holder costs no step.
    if (replaceable && state_saved && !holder->seen_closing)
      return Absence{.holder = holder, .drained = true};
    // The usual end of a killed worker: its stream has closed, and its peers' collectives broke.
    if (broken_) return Absence{.holder = holder, .drained = false};
    // No collective has broken, but the holder has had time to reconnect, and the run need not
    // wait.
    const bool overdue =
        holder->seen_closing && clock_.now() - holder->last_heard >= kReconnectWindow;
    if (overdue && (replaceable || rescue_wanted))
      return Absence{.holder = holder, .drained = false};
  }
  return std::nullopt;
}

const Member* FailureDetector::FindSilentMember() const {
  for (const Member* member : members_.Everyone()) {
    if (clock_.now() - member->last_heard > heartbeat_timeout_) return member;
  }
  return nullptr;
}

std::optional<BrokenCollective> FailureDetector::FindUnexplainedCollective() const {
  return broken_ && clock_.now() >= broken_->due ? broken_ : std::nullopt;
}

// A rank inside a collective is waiting for another, so it is blamed after those outside one. The
// count of collectives only breaks ties, since pipeline stages take part in different numbers.
const Member& FailureDetector::FindFurthestBehind(const GenerationState& generation, RunPhase phase,
                                                  std::optional<int> writer) const {
  return **std::ranges::min_element(members_.holders(), {}, [&](const Member* holder) {
    const v1::Heartbeat& progress = holder->progress;
    return std::tuple(holder->rank != writer, generation.HasAnswered(*holder->rank, phase),
                      progress.step(), progress.phase(), progress.in_collective(),
                      progress.collectives());
  });
}

}  // namespace lockstep
