// The coordinator that rank 0's relay starts in a run folder, and starts again if it dies.
#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "base/net.h"
#include "coordinator/record/run_folder.h"
#include "proto/relay.pb.h"
#include "rpc/credential_flags.h"
#include "storage/file.h"

namespace lockstep {

class HostedCoordinator {
 public:
  struct Options {
    RunFolder folder;
    int workers = 1;
    // The name by which other hosts reach this one. Empty: the coordinator listens on loopback.
    std::string public_name;
    std::string metrics_listen = "127.0.0.1:0";
  };

  // Returns once the coordinator listens. If other hosts can reach it, it has TLS and tokens.
  static absl::StatusOr<std::unique_ptr<HostedCoordinator>> Start(Options options);
  // Stops the coordinator, and waits for it.
  ~HostedCoordinator();

  HostPort address() const { return {"127.0.0.1", invitation_.port()}; }
  const ClientCredentialFlags& credentials() const { return credentials_; }
  const v1::RelayReply::Invitation& invitation() const { return invitation_; }

 private:
  explicit HostedCoordinator(Options options) : options_(std::move(options)) {}

  absl::Status PrepareFolder();
  absl::Status WriteCredentials();
  // Runs on `thread_`, and fulfils `listening` with the port or with why there is none.
  void Supervise(std::promise<absl::StatusOr<int>> listening);
  // Returns the port once the coordinator with this pid listens, and keeps it for its successors.
  std::optional<int> KeepEndpointsOf(pid_t pid);

  const Options options_;
  Descriptor lock_;  // It keeps a second job from this one's files.
  std::vector<std::string> flags_;
  std::vector<std::string> flags_of_this_start_;
  ClientCredentialFlags credentials_;
  v1::RelayReply::Invitation invitation_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace lockstep
