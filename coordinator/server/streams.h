// The gRPC server, as a queue of events for one thread.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/net.h"
#include "coordinator/core/effects.h"
#include "proto/operator.pb.h"
#include "rpc/credentials.h"

namespace lockstep {

// What operators' calls come to.
class Desk {
 public:
  virtual ~Desk() = default;
  virtual v1::RunStatus GetStatus() = 0;
  virtual absl::StatusOr<v1::Explanation> Explain(int64_t step) = 0;
  virtual absl::StatusOr<v1::RunStatus> Command(v1::CommandRequest::Kind kind) = 0;
};

// No thread is tied to a stream, and no call waits for a worker. Destruction gives the streams that
// are closing a moment to deliver what was sent, and breaks the others.
class Streams {
 public:
  struct Event {
    StreamId stream;
    std::optional<v1::WorkerMessage>
        message;  // None: the stream closed, and this is its last event.
  };

  static absl::StatusOr<std::unique_ptr<Streams>> Listen(const HostPort& address,
                                                         const ServerCredentials& credentials);
  virtual ~Streams() = default;

  // With the port that was taken.
  virtual HostPort address() const = 0;

  // All events so far, in order. Waits up to `timeout` for the first, or for an operator.
  virtual std::vector<Event> Take(absl::Duration timeout) = 0;

  // Answers the operators who are waiting, on this thread.
  virtual void Attend(Desk& desk) = 0;

  // Streams that have closed are passed over.
  virtual void Deliver(const Send& send) = 0;
  virtual void HangUp(StreamId stream) = 0;
};

}  // namespace lockstep
