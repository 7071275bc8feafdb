#include "worker/channel.h"

#include <mutex>

#include "grpcpp/grpcpp.h"
#include "proto/coordinator.grpc.pb.h"

namespace lockstep {
namespace {

constexpr int kMaxCoordinatorMessageBytes = 64 << 20;  // An assignment lists every data file.
constexpr std::chrono::milliseconds kPoll{50};
// gRPC waits 20 s for an address that drops packets, as a deleted pod's does, and backs off for up
// to two minutes after a name was not found. A new channel does neither.
constexpr int kPollsPerChannel = 60;

class GrpcChannel final : public Channel {
 public:
  explicit GrpcChannel(const std::shared_ptr<grpc::Channel>& channel)
      : stub_(v1::Coordinator::NewStub(channel)), stream_(stub_->Work(&context_)) {}

  void Write(const v1::WorkerMessage& message) override {
    const std::scoped_lock lock(write_mutex_);
    stream_->Write(message);
  }

  std::optional<v1::CoordinatorMessage> Read() override {
    v1::CoordinatorMessage message;
    return stream_->Read(&message) ? std::optional(std::move(message)) : std::nullopt;
  }

  void Cancel() override { context_.TryCancel(); }

 private:
  std::unique_ptr<v1::Coordinator::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::WorkerMessage, v1::CoordinatorMessage>> stream_;
  std::mutex write_mutex_;
};

}  // namespace

std::unique_ptr<Channel> Channel::Open(const HostPort& coordinator,
                                       absl::FunctionRef<bool()> keep_trying) {
  grpc::ChannelArguments arguments;
  // A proxy for the internet is no way into the cluster.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  arguments.SetMaxReceiveMessageSize(kMaxCoordinatorMessageBytes);
  while (keep_trying()) {
    const auto channel = grpc::CreateCustomChannel("dns:///" + coordinator.ToString(),
                                                   grpc::InsecureChannelCredentials(), arguments);
    for (int poll = 0; poll < kPollsPerChannel && keep_trying(); ++poll) {
      if (channel->WaitForConnected(std::chrono::system_clock::now() + kPoll))
        return std::make_unique<GrpcChannel>(channel);
    }
  }
  return nullptr;
}

}  // namespace lockstep
