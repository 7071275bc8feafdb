#include "kernels/errors.h"

#include "absl/strings/cord.h"
#include "base/error.h"

namespace lockstep {
namespace {

// Several of these failures share a class, so the status code tells them apart.
absl::Status WithCode(absl::StatusCode code, ErrorClass error_class, std::string_view message) {
  absl::Status status(code, message);
  MakeError(error_class, message)
      .ForEachPayload(
          [&](std::string_view key, const absl::Cord& value) { status.SetPayload(key, value); });
  return status;
}

}  // namespace

absl::Status OutOfMemoryError(std::string_view message) {
  return WithCode(absl::StatusCode::kResourceExhausted, ErrorClass::kHost, message);
}
bool IsOutOfMemory(const absl::Status& status) { return absl::IsResourceExhausted(status); }

absl::Status NoGpuError(std::string_view message) {
  return WithCode(absl::StatusCode::kNotFound, ErrorClass::kHost, message);
}
bool IsNoGpu(const absl::Status& status) { return absl::IsNotFound(status); }

absl::Status UnsupportedError(std::string_view message) {
  return WithCode(absl::StatusCode::kUnimplemented, ErrorClass::kHost, message);
}
bool IsUnsupported(const absl::Status& status) { return absl::IsUnimplemented(status); }

absl::Status StreamTimeoutError(std::string_view message) {
  return WithCode(absl::StatusCode::kDeadlineExceeded, ErrorClass::kPassing, message);
}
bool IsStreamTimeout(const absl::Status& status) { return absl::IsDeadlineExceeded(status); }

}  // namespace lockstep
