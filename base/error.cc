#include "base/error.h"

#include <optional>

#include "absl/strings/cord.h"

namespace lockstep {

namespace {

// The class travels as a payload of the status, so a library's own status never has one.
constexpr std::string_view kPayloadKey = "lockstep/error-class";

struct Encoding {
  ErrorClass error_class;
  std::string_view payload;
  absl::StatusCode code;  // What a gRPC client sees.
};

constexpr Encoding kEncodings[] = {
    {ErrorClass::kJob, "job", absl::StatusCode::kInvalidArgument},
    {ErrorClass::kPassing, "passing", absl::StatusCode::kUnavailable},
    {ErrorClass::kHost, "host", absl::StatusCode::kFailedPrecondition},
    {ErrorClass::kCorruption, "corruption", absl::StatusCode::kDataLoss},
};

}  // namespace

absl::Status MakeError(ErrorClass error_class, std::string_view message) {
  for (const Encoding& encoding : kEncodings) {
    if (encoding.error_class != error_class) continue;
    absl::Status status(encoding.code, message);
    status.SetPayload(kPayloadKey, absl::Cord(encoding.payload));
    return status;
  }
  return absl::UnknownError(message);
}

ErrorClass ClassOf(const absl::Status& status) {
  const std::optional<absl::Cord> payload = status.GetPayload(kPayloadKey);
  for (const Encoding& encoding : kEncodings) {
    if (payload == encoding.payload) return encoding.error_class;
  }
  return ErrorClass::kUnclassified;
}

absl::Status WithContext(const absl::Status& status, std::string_view context) {
  if (status.ok()) return status;
  absl::Status result(status.code(), absl::StrCat(context, ": ", status.message()));
  status.ForEachPayload(
      [&](std::string_view key, const absl::Cord& payload) { result.SetPayload(key, payload); });
  return result;
}

}  // namespace lockstep
