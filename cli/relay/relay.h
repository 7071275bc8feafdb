// Carries one rank's votes from a training program to the coordinator. docs/protocol.md describes
// the lines on its standard input and output.
#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/relay.pb.h"
#include "worker/link/coordinator_link.h"

namespace lockstep {

// Writes one line to the program. Any thread may call these.
void Reply(const v1::RelayReply& reply);
void ReplyWithError(const absl::Status& error);

// The thread that calls Serve() only reads requests, so it sees at once if the program dies. Each
// wait for the coordinator has a thread of its own.
class Relay {
 public:
  Relay(std::unique_ptr<Dialer> dialer, absl::Duration connect_timeout, std::string node);
  ~Relay();

  // Returns when the program has left or died, or with an error if it has broken the protocol.
  absl::Status Serve();

  bool has_voted() const { return round_ > 0; }

 private:
  absl::Status Handle(const v1::RelayRequest& request);
  void Start(const v1::ClientStart& start);
  void Submit(v1::Vote vote);
  void AwaitFinish();
  // Tells the coordinator how the program has ended, if it can within a few seconds.
  void SayGoodbye(const std::optional<std::string>& failure);

  std::unique_ptr<Dialer> dialer_;  // Until the link has it.
  const absl::Duration connect_timeout_;
  const std::string node_;
  int64_t round_ = 0;
  std::atomic<int> leaving_ = 0;  // The link takes it for a count of stop signals.
  std::atomic<bool> program_ended_ = false;
  std::atomic<bool> program_waits_ = false;  // For a reply.

  std::optional<CoordinatorLink> link_;
  std::future<void> answer_;  // To the last request. These two use the link.
  std::future<void> finish_;
};

}  // namespace lockstep
