// Trying again after an error that may pass, and what it means if that does not help.
#pragma once

#include <algorithm>
#include <chrono>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/time/clock.h"
#include "base/error.h"

namespace lockstep {

inline absl::Status StatusOf(absl::Status status) { return status; }
template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

inline bool IsPassing(const absl::Status& error) { return ClassOf(error) == ErrorClass::kPassing; }

inline constexpr std::string_view kLastingPayload = "lockstep/lasting";

// An error of the host's that a new process would have too, such as a missing file or GPU. If every
// host has it, it is the job's.
inline absl::Status LastingFault(std::string_view message) {
  absl::Status fault = HostError(message);
  fault.SetPayload(kLastingPayload, absl::Cord());
  return fault;
}
inline bool IsLasting(const absl::Status& error) {
  return error.GetPayload(kLastingPayload).has_value();
}

// Calls `attempt`, which returns a Status or a StatusOr, until it succeeds, `patience` has passed
// since its first failure, or `may_pass` is false for its error. Returns the last result.
template <typename Attempt, typename MayPass = decltype(&IsPassing)>
auto Retry(absl::Duration patience, const Attempt& attempt, MayPass may_pass = &IsPassing) {
  constexpr absl::Duration kLongestPause = absl::Milliseconds(500);
  auto result = attempt();
  const auto first_failure = std::chrono::steady_clock::now();
  for (absl::Duration pause = absl::Milliseconds(10);
       !StatusOf(result).ok() && may_pass(StatusOf(result)) &&
       absl::FromChrono(std::chrono::steady_clock::now() - first_failure) < patience;
       pause = std::min(2 * pause, kLongestPause)) {
    absl::SleepFor(pause);
    result = attempt();
  }
  return result;
}

}  // namespace lockstep
