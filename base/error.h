// Errors that say whose they are. The code that meets a failure gives it a class, since only that
// code knows what the failure means. Callers ask ClassOf(), and never read the status code.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace lockstep {

enum class ErrorClass : uint8_t {
  kUnclassified,  // OK, or an error that nobody gave a class. A restart may cure it.
  kJob,           // Wrong on every host, such as a bad key. Only the user can cure it.
  kPassing,       // May go away by itself, such as EIO or a name that does not resolve.
  kHost,          // Wrong on this host alone, such as a missing GPU or driver.
  kCorruption,    // Stored bytes were read, and they are not the bytes that were written.
};

// `message` names the place, the cause and a remedy.
absl::Status MakeError(ErrorClass error_class, std::string_view message);

ErrorClass ClassOf(const absl::Status& status);

// Puts `context` and ": " before the message of an error, and keeps its class.
absl::Status WithContext(const absl::Status& status, std::string_view context);

template <typename... Parts>
absl::Status BadInput(const Parts&... parts) {
  return MakeError(ErrorClass::kJob, absl::StrCat(parts...));
}

template <typename... Parts>
absl::Status PassingError(const Parts&... parts) {
  return MakeError(ErrorClass::kPassing, absl::StrCat(parts...));
}

template <typename... Parts>
absl::Status HostError(const Parts&... parts) {
  return MakeError(ErrorClass::kHost, absl::StrCat(parts...));
}

template <typename... Parts>
absl::Status CorruptionError(const Parts&... parts) {
  return MakeError(ErrorClass::kCorruption, absl::StrCat(parts...));
}

}  // namespace lockstep
