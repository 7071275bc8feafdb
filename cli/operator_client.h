// The calls that an operator's commands make to a coordinator. This header includes none of gRPC's,
// which keeps the verbs quick to compile.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "base/command_line.h"
#include "base/net.h"
#include "coordinator/record/run_folder.h"
#include "proto/operator.pb.h"
#include "rpc/credential_flags.h"
#include "rpc/credentials.h"

namespace lockstep {

// The flags that every operator's command has.
struct OperatorFlags {
  bool json = false;
  std::string run_dir;      // If it is given, `coordinator` is not used.
  std::string coordinator;  // Empty for the default address.
  ClientCredentialFlags credentials;

  void AddTo(CommandLine& line);
};

// The flags of a command that changes the run.
struct ControlFlags : OperatorFlags {
  absl::Duration wait = absl::Minutes(10);

  void AddWithWaitTo(CommandLine& line);
};

// Each call makes a connection of its own, so it finds a coordinator that has restarted. A call
// that gets no answer fails with an error of class kPassing.
class OperatorClient {
 public:
  static absl::StatusOr<OperatorClient> Open(const OperatorFlags& flags);

  // Given a run folder whose coordinator does not answer, this reads the status from the record.
  absl::StatusOr<v1::RunStatus> GetStatus() const;

  // Given a run folder, this reads the record and needs no coordinator.
  absl::StatusOr<v1::Explanation> Explain(int64_t step) const;

  // Returns once the coordinator has accepted the command, which may be before it takes effect.
  absl::StatusOr<v1::RunStatus> Command(v1::CommandRequest::Kind kind) const;

  // The same for `set` and `rollback`. Given a run folder that has no coordinator, it puts the
  // command in the record itself.
  absl::StatusOr<v1::RunStatus> Intervene(const v1::CommandRequest& request) const;

 private:
  // Returns false, having done nothing, if a coordinator has the folder.
  absl::StatusOr<bool> RecordIntervention(const v1::CommandRequest& request) const;
  absl::StatusOr<HostPort> Address() const;
  template <typename Reply, typename Method, typename Request>
  absl::StatusOr<Reply> Call(Method method, const Request& request) const;

  std::optional<RunFolder> folder_;
  std::string address_;
  ClientCredentials credentials_;
};

}  // namespace lockstep
