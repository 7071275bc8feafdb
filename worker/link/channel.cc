#include "worker/link/channel.h"

#include <mutex>

#include "base/net.h"
#include "proto/coordinator.grpc.pb.h"
#include "rpc/dial.h"

namespace lockstep {
namespace {

constexpr std::chrono::milliseconds kPoll{100};
// gRPC waits 20 s for an address that drops packets, as a deleted pod's does, and backs off for up
// to two minutes after a name was not found. A new channel does neither.
constexpr int kPollsPerChannel = 30;

class GrpcChannel final : public Channel {
 public:
  GrpcChannel(const std::shared_ptr<grpc::Channel>& channel, HostPort coordinator,
              const std::string& token)
      : coordinator_(std::move(coordinator)), stub_(v1::Coordinator::NewStub(channel)) {
    AddToken(token, context_);
    stream_ = stub_->Work(&context_);
  }

  void Write(const v1::WorkerMessage& message) override {
    const std::scoped_lock lock(write_mutex_);
    if (!ended_) stream_->Write(message);
  }

  absl::StatusOr<v1::CoordinatorMessage> Read() override {
    v1::CoordinatorMessage message;
    if (stream_->Read(&message)) return message;
    const std::scoped_lock lock(write_mutex_);
    ended_ = true;
    return WhyCallFailed(stream_->Finish(), coordinator_);
  }

  void Cancel() override { context_.TryCancel(); }

 private:
  const HostPort coordinator_;
  std::unique_ptr<v1::Coordinator::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::WorkerMessage, v1::CoordinatorMessage>> stream_;
  std::mutex write_mutex_;
  bool ended_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Channel>> Channel::Open(const HostPort& coordinator,
                                                       const ClientCredentials& credentials,
                                                       absl::FunctionRef<bool()> keep_trying) {
  const std::shared_ptr<grpc::Channel> channel = Dial(coordinator, credentials.tls);
  for (int poll = 0; poll < kPollsPerChannel && keep_trying(); ++poll) {
    // A stream on a channel that has failed ends at once, and tells why.
    if (channel->WaitForConnected(std::chrono::system_clock::now() + kPoll) ||
        channel->GetState(false) == GRPC_CHANNEL_TRANSIENT_FAILURE) {
      return std::make_unique<GrpcChannel>(channel, coordinator, credentials.token);
    }
  }
  return absl::UnavailableError("it does not answer");
}

}  // namespace lockstep
