#include "cli/operator_client.h"

#include "absl/time/clock.h"
#include "base/command_line.h"
#include "base/error.h"
#include "base/net.h"
#include "base/retry.h"
#include "base/status_macros.h"
#include "coordinator/core/interventions.h"
#include "coordinator/core/run.h"
#include "coordinator/record/endpoints.h"
#include "coordinator/record/explain.h"
#include "coordinator/record/run_lock.h"
#include "job/external.h"
#include "proto/coordinator.grpc.pb.h"
#include "rpc/dial.h"
#include "storage/file.h"

namespace lockstep {

void OperatorFlags::AddTo(CommandLine& line) {
  line.AddSwitch("json", &json, "print JSON");
  line.AddText("run-dir", "DIR", &run_dir, "the run folder, if it is on this machine")
      .OrVariable("LOCKSTEP_RUN_DIR");
  line.AddText("coordinator", "HOST:PORT", &coordinator,
               "or where its coordinator listens (127.0.0.1:7070)")
      .OrVariable("LOCKSTEP_COORDINATOR");
  credentials.AddTo(line);
}

void ControlFlags::AddWithWaitTo(CommandLine& line) {
  line.AddDuration("wait", &wait, "how long to wait for it to take effect (10m; 0s does not)");
  OperatorFlags::AddTo(line);
}

absl::StatusOr<OperatorClient> OperatorClient::Open(const OperatorFlags& flags) {
  OperatorClient client;
  if (!flags.run_dir.empty()) client.folder_ = {flags.run_dir};
  client.address_ = flags.coordinator.empty() ? "127.0.0.1:7070" : flags.coordinator;
  ClientCredentialFlags files = flags.credentials;
  if (std::error_code ignored;
      client.folder_ && files.token_file.empty() &&
      std::filesystem::exists(client.folder_->relay_credentials() / "operator-token", ignored)) {
    files.tls.authority = client.folder_->relay_credentials() / "ca.crt";
    files.token_file = client.folder_->relay_credentials() / "operator-token";
  }
  ASSIGN_OR_RETURN(client.credentials_, ClientCredentials::Read(files));
  return client;
}

absl::StatusOr<HostPort> OperatorClient::Address() const {
  if (!folder_) return HostPort::Parse("--coordinator", address_);
  RETURN_IF_ERROR(Record::OpenToRead(*folder_).status());
  const std::optional<Endpoints> endpoints = ReadEndpoints(*folder_);
  if (!endpoints)
    return PassingError(folder_->path.string(), ": has no coordinator. Start the run again.");
  ASSIGN_OR_RETURN(HostPort address,
                   HostPort::Parse(folder_->endpoints().native(), endpoints->listen));
  // The folder is on this machine, so loopback reaches a coordinator that listens everywhere.
  if (address.host == "0.0.0.0" || address.host == "[::]") address.host = "127.0.0.1";
  return address;
}

template <typename Reply, typename Method, typename Request>
absl::StatusOr<Reply> OperatorClient::Call(Method method, const Request& request) const {
  ASSIGN_OR_RETURN(const HostPort address, Address());
  v1::Operator::Stub stub(Dial(address, credentials_.tls));
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(8));
  AddToken(credentials_.token, context);
  Reply reply;
  const grpc::Status status = (stub.*method)(&context, request, &reply);
  if (status.ok()) return reply;
  // The coordinator answered, but the run is in no state to carry out the request.
  if (status.error_code() == grpc::FAILED_PRECONDITION)
    return absl::FailedPreconditionError(status.error_message());
  absl::Status why = WhyCallFailed(status, address);
  if (ClassOf(why) == ErrorClass::kJob) return why;
  return PassingError("no answer from the coordinator at ", address.ToString(), ": ", why.message(),
                      ".", folder_ ? "" : " Name the run with --coordinator or --run-dir.");
}

absl::StatusOr<v1::RunStatus> OperatorClient::GetStatus() const {
  absl::StatusOr<v1::RunStatus> live =
      Call<v1::RunStatus>(&v1::Operator::Stub::GetStatus, v1::StatusRequest());
  if (!folder_ || ClassOf(live.status()) == ErrorClass::kJob) return live;
  ASSIGN_OR_RETURN(const Record::Header header, Record::ReadHeaderIn(*folder_));
  // A coordinator that was killed leaves its port in the folder, and another run may have it now.
  if (live.ok() && live->run_id() == header.run_id) return live;
  v1::RunStatus status = StoredStatus(header.run_id, header.job.spec(), header.state);
  status.set_generation(header.membership.generation());
  status.set_unix_micros(absl::ToUnixMicros(absl::Now()));
  if (!header.state.has_finish() && !live.ok()) status.set_detail(live.status().message());
  return status;
}

absl::StatusOr<v1::Explanation> OperatorClient::Explain(int64_t step) const {
  if (!folder_) {
    v1::ExplainRequest request;
    request.set_step(step);
    return Call<v1::Explanation>(&v1::Operator::Stub::Explain, request);
  }
  ASSIGN_OR_RETURN(const Record record, Record::OpenToRead(*folder_));
  ASSIGN_OR_RETURN(const Record::Header header, record.ReadHeader());
  return lockstep::Explain(record, header.job, step);
}

absl::StatusOr<v1::RunStatus> OperatorClient::Command(v1::CommandRequest::Kind kind) const {
  ASSIGN_OR_RETURN(const v1::RunStatus status, GetStatus());
  if (status.workload() == v1::WORKLOAD_EXTERNAL) RETURN_IF_ERROR(RefuseExternalCommand(kind));
  if (status.state() == v1::STATE_NOT_RUNNING)
    return PassingError("the run has no coordinator. ", status.detail());
  if (status.state() >= v1::STATE_DONE) return BadInput("the run has ended: ", status.detail());
  v1::CommandRequest request;
  request.set_kind(kind);
  return Call<v1::RunStatus>(&v1::Operator::Stub::Command, request);
}

// A coordinator may die or start at any moment. To ask again is safe, since the second `set` finds
// nothing to change, and the second rollback leads to the same place.
absl::StatusOr<v1::RunStatus> OperatorClient::Intervene(const v1::CommandRequest& request) const {
  constexpr absl::Duration kPatience = absl::Seconds(30);
  if (!folder_) return Call<v1::RunStatus>(&v1::Operator::Stub::Command, request);
  return Retry(kPatience, [&]() -> absl::StatusOr<v1::RunStatus> {
    ASSIGN_OR_RETURN(const bool recorded, RecordIntervention(request));
    ASSIGN_OR_RETURN(v1::RunStatus status, GetStatus());
    if (recorded) return status;
    if (status.release().empty() && status.state() >= v1::STATE_DONE)
      return PassingError(
          "the run's coordinator holds its folder, but does not answer. Try again.");
    return Call<v1::RunStatus>(&v1::Operator::Stub::Command, request);
  });
}

absl::StatusOr<bool> OperatorClient::RecordIntervention(const v1::CommandRequest& request) const {
  RETURN_IF_ERROR(Record::OpenToRead(*folder_).status());
  ASSIGN_OR_RETURN(const std::optional<RunLock> lock, TryToLock(*folder_));
  if (!lock) return false;
  ASSIGN_OR_RETURN(Record record, Record::OpenToWrite(*folder_));
  ASSIGN_OR_RETURN(Record::Header header, record.ReadHeader());
  ASSIGN_OR_RETURN(v1::Intervention intervention,
                   ParseIntervention(request, header.job, header.state, header.checkpoints));
  *header.state.add_interventions() = std::move(intervention);
  RETURN_IF_ERROR(record.Write(header.run_id, {.state = header.state}));
  return true;
}

}  // namespace lockstep
