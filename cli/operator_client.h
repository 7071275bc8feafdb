// An operator's calls to a coordinator, with none of gRPC's headers.
#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "base/command_line.h"
#include "base/net.h"
#include "coordinator/record/run_folder.h"
#include "proto/operator.pb.h"
#include "rpc/credentials.h"

namespace lockstep {

// A call that may succeed later fails with UNAVAILABLE.
class OperatorClient {
 public:
  static std::vector<Flag> With(
      std::vector<Flag> flags);  // Adds --json, and those that Open takes.
  static absl::StatusOr<OperatorClient> Open(const CommandLine& line);

  // With a run folder whose coordinator does not answer, these two read its record.
  absl::StatusOr<v1::RunStatus> GetStatus() const;
  absl::StatusOr<v1::Explanation> Explain(int64_t step) const;

  absl::StatusOr<v1::RunStatus> Command(v1::CommandRequest::Kind kind) const;

 private:
  absl::StatusOr<HostPort> Address() const;
  template <typename Reply, typename Method, typename Request>
  absl::StatusOr<Reply> Call(Method method, const Request& request) const;

  std::optional<RunFolder> folder_;
  std::string address_;
  ClientCredentials credentials_;
};

}  // namespace lockstep
