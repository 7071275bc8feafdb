#include "cli/operator_client.h"

#include "absl/time/clock.h"
#include "base/command_line.h"
#include "base/error.h"
#include "base/json.h"
#include "base/net.h"
#include "base/status_macros.h"
#include "coordinator/core/run.h"
#include "coordinator/record/explain.h"
#include "proto/coordinator.grpc.pb.h"
#include "rpc/dial.h"
#include "storage/file.h"

namespace lockstep {

std::vector<Flag> OperatorClient::With(std::vector<Flag> flags) {
  flags.insert(
      flags.end(),
      {{"json", "", "print JSON"},
       {"run-dir", "DIR", "the run folder, if it is on this machine", false, "LOCKSTEP_RUN_DIR"},
       {"coordinator", "HOST:PORT", "or where its coordinator listens (127.0.0.1:7070)", false,
        "LOCKSTEP_COORDINATOR"}});
  return ClientCredentials::With(std::move(flags));
}

absl::StatusOr<OperatorClient> OperatorClient::Open(const CommandLine& line) {
  OperatorClient client;
  if (line.Has("run-dir")) client.folder_ = {line.Get("run-dir")};
  client.address_ = line.Get("coordinator", "127.0.0.1:7070");
  ASSIGN_OR_RETURN(client.credentials_, ClientCredentials::Read(line));
  return client;
}

absl::StatusOr<HostPort> OperatorClient::Address() const {
  if (!folder_) return HostPort::Parse("--coordinator", address_);
  RETURN_IF_ERROR(Record::OpenToRead(*folder_).status());
  const absl::StatusOr<nlohmann::json> endpoints =
      ParseJsonObject(ReadFile(folder_->endpoints(), 1 << 16).value_or(""), "");
  if (!endpoints.ok() || !endpoints->value("listen", nlohmann::json()).is_string())
    return absl::UnavailableError(folder_->path.string() +
                                  ": has no coordinator. Start the run again.");
  ASSIGN_OR_RETURN(HostPort address, HostPort::Parse(folder_->endpoints().native(),
                                                     endpoints->at("listen").get<std::string>()));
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
  if (status.error_code() == grpc::FAILED_PRECONDITION)
    return absl::FailedPreconditionError(status.error_message());
  absl::Status why = WhyCallFailed(status, address);
  if (!absl::IsUnavailable(why)) return why;
  return absl::UnavailableError(
      absl::StrCat("no answer from the coordinator at ", address.ToString(), ": ", why.message(),
                   ".", folder_ ? "" : " Name the run with --coordinator or --run-dir."));
}

absl::StatusOr<v1::RunStatus> OperatorClient::GetStatus() const {
  absl::StatusOr<v1::RunStatus> live =
      Call<v1::RunStatus>(&v1::Operator::Stub::GetStatus, v1::StatusRequest());
  if (!folder_ || absl::IsInvalidArgument(live.status())) return live;
  ASSIGN_OR_RETURN(const Record record, Record::OpenToRead(*folder_));
  ASSIGN_OR_RETURN(const Record::Header header, record.ReadHeader());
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
  if (status.state() == v1::STATE_NOT_RUNNING)
    return absl::UnavailableError("the run has no coordinator. " + status.detail());
  if (status.state() >= v1::STATE_DONE) return BadInput("the run has ended: ", status.detail());
  v1::CommandRequest request;
  request.set_kind(kind);
  return Call<v1::RunStatus>(&v1::Operator::Stub::Command, request);
}

}  // namespace lockstep
