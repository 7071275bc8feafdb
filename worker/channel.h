// A worker's gRPC stream, with none of gRPC's headers.
#pragma once

#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "base/command_line.h"
#include "proto/control.pb.h"

namespace lockstep {

// One thread may read while any others write or cancel.
class Channel {
 public:
  // Null if `keep_trying` says no first. Each call looks the name up anew and makes a connection of
  // its own, so a coordinator that has moved is found.
  static std::unique_ptr<Channel> Open(const HostPort& coordinator,
                                       absl::FunctionRef<bool()> keep_trying);
  virtual ~Channel() = default;

  // A failure shows in Read().
  virtual void Write(const v1::WorkerMessage& message) = 0;

  // Nothing, once the stream has ended.
  virtual std::optional<v1::CoordinatorMessage> Read() = 0;

  // Ends the stream, and any call that is waiting on it.
  virtual void Cancel() = 0;
};

}  // namespace lockstep
