// The transport between a worker and the coordinator. grpc_channel.h has the real one.
#pragma once

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/control.pb.h"

namespace lockstep {

// One two-way stream of messages. One thread may read while others write or cancel.
class Channel {
 public:
  virtual ~Channel() = default;

  // Blocks while the coordinator is too far behind. If the stream has ended, the message is lost,
  // and Read() reports why.
  virtual void Write(const v1::WorkerMessage& message) = 0;

  // Blocks until a message arrives or the stream ends. An error of ErrorClass::kJob, such as a
  // refused token, means that a new stream would fail too. Do not call it again after an error.
  virtual absl::StatusOr<v1::CoordinatorMessage> Read() = 0;

  // Ends the stream, and wakes any call that is blocked on it. It never blocks.
  virtual void Cancel() = 0;
};

// Opens channels to one coordinator. It is used from one thread at a time.
class Dialer {
 public:
  virtual ~Dialer() = default;

  // Makes one attempt, which lasts a few seconds at most, and ends early once `keep_trying` returns
  // false. Its errors mean the same as those of Channel::Read().
  virtual absl::StatusOr<std::unique_ptr<Channel>> Open(absl::FunctionRef<bool()> keep_trying) = 0;

  // Names the coordinator in error messages.
  virtual std::string address() const = 0;
};

}  // namespace lockstep
