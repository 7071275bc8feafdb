#include "base/exit_code.h"

#include <cstdio>
#include <cstdlib>
#include <iostream>

#include "absl/strings/cord.h"
#include "base/error.h"
#include "base/log.h"

namespace lockstep {
namespace {

constexpr std::string_view kUsagePayload = "lockstep/usage";

}  // namespace

int ExitCodeOf(const absl::Status& status) {
  if (status.ok()) return kExitDone;
  switch (ClassOf(status)) {
    case ErrorClass::kJob:
    case ErrorClass::kCorruption:  // No copy was left to fall back on, so a restart cannot help.
      return kExitBadInput;
    case ErrorClass::kPassing:
    case ErrorClass::kHost:
    case ErrorClass::kUnclassified:
      break;
  }
  return kExitFailure;
}

int Conclude(const absl::StatusOr<int>& exit_code) {
  if (exit_code.ok()) return *exit_code;
  Log(exit_code.status().message());
  if (const auto usage = exit_code.status().GetPayload(kUsagePayload)) std::cerr << *usage << "\n";
  return ExitCodeOf(exit_code.status());
}

void ExitWithoutTeardown(int exit_code) {
  std::fflush(stdout);  // std::cout writes through it.
  std::_Exit(exit_code);
}

absl::Status WithUsage(absl::Status error, std::string_view usage) {
  error.SetPayload(kUsagePayload, absl::Cord(usage));
  return error;
}

}  // namespace lockstep
