// A worker's gRPC stream, with none of gRPC's headers.
#pragma once

#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/net.h"
#include "proto/control.pb.h"
#include "rpc/credentials.h"

namespace lockstep {

// One thread may read while any others write or cancel.
class Channel {
 public:
  // Waits a few seconds at most, and less if `keep_trying` says no. Bad input means that trying
  // again cannot help.
  static absl::StatusOr<std::unique_ptr<Channel>> Open(const HostPort& coordinator,
                                                       const ClientCredentials& credentials,
                                                       absl::FunctionRef<bool()> keep_trying);
  virtual ~Channel() = default;

  // A failure shows in Read().
  virtual void Write(const v1::WorkerMessage& message) = 0;

  // Fails, as Open does, once the stream has ended. It must not be called again then.
  virtual absl::StatusOr<v1::CoordinatorMessage> Read() = 0;

  // Ends the stream, and any call that is waiting on it.
  virtual void Cancel() = 0;
};

}  // namespace lockstep
