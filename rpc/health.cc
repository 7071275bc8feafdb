#include "rpc/health.h"

#include <unistd.h>

#include <algorithm>
#include <semaphore>
#include <thread>

#include "base/error.h"
#include "base/net.h"
#include "base/status_macros.h"
#include "grpcpp/generic/callback_generic_service.h"
#include "grpcpp/grpcpp.h"
#include "rpc/connection_limits.h"
#include "rpc/stall_detector.h"

namespace lockstep {
namespace {

constexpr int kMaxRequestBytes = 1024;

// A probe that comes beyond this is refused, so it is as high as leaves the process enough
// descriptors.
int MostConnections() {
  return static_cast<int>(std::min<int64_t>(sysconf(_SC_OPEN_MAX) / 4, 8192));
}

class GrpcHealth final : public Health {
 public:
  ~GrpcHealth() override {
    done_.release();
    if (server_ == nullptr) return;
    watcher_.join();
    server_->Shutdown(std::chrono::system_clock::now());
  }

  bool Start(const HostPort& address) {
    // The switch applies to every server that the process builds, so it is turned off again below.
    grpc::EnableDefaultHealthCheckService(true);
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address.ToString(), grpc::InsecureServerCredentials());
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    LimitConnections(builder, MostConnections());
    builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
    builder.RegisterCallbackGenericService(&unimplemented_);
    server_ = builder.BuildAndStart();
    grpc::EnableDefaultHealthCheckService(false);
    if (server_ == nullptr) return false;
    watcher_ = std::thread([this] {
      while (!done_.try_acquire_for(std::chrono::seconds(1)))
        server_->GetHealthCheckService()->SetServingStatus(stalls_.CountSecond());
    });
    return true;
  }

  void Pulse() override { stalls_.Pulse(); }

 private:
  grpc::CallbackGenericService unimplemented_;  // A server with no service does not start.
  std::unique_ptr<grpc::Server> server_;
  StallDetector stalls_;
  std::binary_semaphore done_{0};
  std::thread watcher_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Health>> Health::Serve(const std::string& listen) {
  if (listen.empty()) return nullptr;
  ASSIGN_OR_RETURN(const HostPort address, HostPort::Parse("--health-listen", listen));
  auto health = std::make_unique<GrpcHealth>();
  if (health->Start(address)) return health;
  return HostError(
      "cannot listen on ", address.ToString(),
      ": the port is taken, or the address is not this machine's. Change --health-listen.");
}

}  // namespace lockstep
