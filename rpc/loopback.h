// Ports and gRPC calls on loopback, for tests.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <future>
#include <memory>
#include <string>

#include "absl/log/check.h"
#include "base/net.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/grpcpp.h"

namespace lockstep {

// A port that the system gives to nobody else. Connections to it are refused until the test starts
// a server there.
class ReservedPort {
 public:
  ReservedPort() : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    const int yes = 1;
    PCHECK(setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) == 0);
    sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    PCHECK(bind(socket_, reinterpret_cast<sockaddr*>(&address), size) == 0);
    PCHECK(getsockname(socket_, reinterpret_cast<sockaddr*>(&address), &size) == 0);
    port_ = ntohs(address.sin_port);
  }
  ReservedPort(const ReservedPort&) = delete;
  ReservedPort& operator=(const ReservedPort&) = delete;
  ~ReservedPort() { close(socket_); }

  HostPort address() const { return {"127.0.0.1", port_}; }

 private:
  const int socket_;
  int port_ = 0;
};

struct RawReply {
  grpc::Status status;
  std::string bytes;
};

// Calls any method with an empty request, and waits for the reply.
inline RawReply CallRaw(const std::shared_ptr<grpc::Channel>& channel, const std::string& method,
                        grpc::ClientContext& context) {
  const grpc::Slice empty;
  const grpc::ByteBuffer request(&empty, 1);
  grpc::ByteBuffer response;
  const auto done = std::make_shared<std::promise<grpc::Status>>();
  grpc::GenericStub stub(channel);
  stub.UnaryCall(&context, method, {}, &request, &response,
                 [done](const grpc::Status& status) { done->set_value(status); });
  RawReply reply = {done->get_future().get()};
  if (grpc::Slice all; response.DumpToSingleSlice(&all).ok())
    reply.bytes.assign(all.begin(), all.end());
  return reply;
}

}  // namespace lockstep
