#include "worker/link/grpc_channel.h"

#include <chrono>
#include <utility>

#include "base/error.h"
#include "base/mutex.h"
#include "proto/coordinator.grpc.pb.h"
#include "rpc/dial.h"

namespace lockstep {
namespace {

// An attempt to connect is abandoned after three seconds, and the next one starts afresh. Left to
// itself, gRPC waits 20 s for an address that drops packets, as a deleted pod's does, and backs off
// for up to two minutes after a name was not found.
constexpr std::chrono::milliseconds kPollPeriod{100};
constexpr int kPollsPerAttempt = 30;

class GrpcChannel final : public Channel {
 public:
  GrpcChannel(const std::shared_ptr<grpc::Channel>& connection, HostPort coordinator,
              const std::string& token)
      : coordinator_(std::move(coordinator)), stub_(v1::Coordinator::NewStub(connection)) {
    AddToken(token, context_);
    stream_ = stub_->Work(&context_);
  }

  void Write(const v1::WorkerMessage& message) override {
    const MutexLock lock(write_mutex_);
    if (!ended_) stream_->Write(message);
  }

  absl::StatusOr<v1::CoordinatorMessage> Read() override {
    v1::CoordinatorMessage message;
    if (stream_->Read(&message)) return message;
    const MutexLock lock(write_mutex_);
    ended_ = true;
    const grpc::Status ending = stream_->Finish();
    absl::Status why = WhyCallFailed(ending, coordinator_);
    // Other hosts may well trust a certificate that this one does not.
    if (ClassOf(why) == ErrorClass::kJob && ending.error_code() == grpc::UNAVAILABLE)
      return HostError(why.message());
    return why;
  }

  void Cancel() override { context_.TryCancel(); }

 private:
  const HostPort coordinator_;
  const std::unique_ptr<v1::Coordinator::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::WorkerMessage, v1::CoordinatorMessage>> stream_;

  Mutex write_mutex_;  // gRPC allows one Write() at a time, and none during or after Finish().
  bool ended_ ABSL_GUARDED_BY(write_mutex_) = false;
};

class GrpcDialer final : public Dialer {
 public:
  GrpcDialer(HostPort coordinator, ClientCredentialFlags files)
      : coordinator_(std::move(coordinator)), files_(std::move(files)) {}

  absl::StatusOr<std::unique_ptr<Channel>> Open(absl::FunctionRef<bool()> keep_trying) override {
    // The files are read for each connection, since they may have been replaced.
    const absl::StatusOr<ClientCredentials> credentials = ClientCredentials::Read(files_);
    if (credentials.ok()) credentials_ = *credentials;
    if (!credentials_) return HostError(credentials.status().message());
    const std::shared_ptr<grpc::Channel> connection = Dial(coordinator_, credentials_->tls);
    for (int poll = 0; poll < kPollsPerAttempt && keep_trying(); ++poll) {
      // gRPC tells why a connection failed only through a call on it. So a failed connection gets a
      // channel too, whose first Read() returns the reason.
      if (connection->WaitForConnected(std::chrono::system_clock::now() + kPollPeriod) ||
          connection->GetState(/*try_to_connect=*/false) == GRPC_CHANNEL_TRANSIENT_FAILURE) {
        return std::make_unique<GrpcChannel>(connection, coordinator_, credentials_->token);
      }
    }
    return PassingError("it does not answer");
  }

  std::string address() const override { return coordinator_.ToString(); }

 private:
  const HostPort coordinator_;
  const ClientCredentialFlags files_;
  std::optional<ClientCredentials> credentials_;  // As they were last read.
};

}  // namespace

std::unique_ptr<Dialer> NewGrpcDialer(HostPort coordinator, ClientCredentialFlags files) {
  return std::make_unique<GrpcDialer>(std::move(coordinator), std::move(files));
}

}  // namespace lockstep
