#include "worker/channel.h"

#include <mutex>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "grpcpp/grpcpp.h"
#include "proto/coordinator.grpc.pb.h"

namespace lockstep {
namespace {

constexpr int kMaxCoordinatorMessageBytes = 64 << 20;  // An assignment lists every data file.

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

absl::StatusOr<std::unique_ptr<Channel>> Channel::Open(const HostPort& coordinator,
                                                       absl::Duration timeout) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY,
                   0);  // A proxy for the internet is no way into the cluster.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  arguments.SetMaxReceiveMessageSize(kMaxCoordinatorMessageBytes);
  const auto channel = grpc::CreateCustomChannel("dns:///" + coordinator.ToString(),
                                                 grpc::InsecureChannelCredentials(), arguments);
  if (!channel->WaitForConnected(absl::ToChronoTime(absl::Now() + timeout))) {
    return absl::UnavailableError(absl::StrCat(
        "no coordinator answered at ", coordinator.ToString(), " in ",
        absl::FormatDuration(timeout), ". Check --coordinator, and that it is running."));
  }
  return std::make_unique<GrpcChannel>(channel);
}

}  // namespace lockstep
