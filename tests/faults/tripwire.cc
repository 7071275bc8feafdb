// Stops a worker with SIGSTOP at a chosen point of its traffic, so that a test can strike just
// there. It stands between the program and the C library.
//
// TRIPWIRE names a file. While it exists, its text is "POINT N" or "POINT N spoil". The worker
// stops when it passes that point for the Nth time, and the file is removed. The points are:
//
//   send         A tensor is about to leave for a peer.
//   receive      A tensor has arrived from a peer. With "spoil", one of its bits is flipped.
//   vote         A vote is about to leave for the coordinator.
//   assignment, decision, rescue
//                That message has arrived from the coordinator, and the worker has yet to see it.
//
// The last two kinds need a connection without TLS.
#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

namespace {

// Gloo puts a header of this size before each tensor, and reads the two separately.
constexpr size_t kGlooHeaderBytes = 48;

// The numbers of these fields in WorkerMessage and CoordinatorMessage.
constexpr int kVote = 7;
constexpr int kAssignment = 4;
constexpr int kDecision = 7;
constexpr int kRescue = 13;

void Pass(std::string_view point, std::span<char> tensor = {}) {
  static std::mutex mutex;
  static int passes = 0;
  const char* path = std::getenv("TRIPWIRE");
  if (path == nullptr) return;
  const int error = errno;
  const std::lock_guard lock(mutex);
  std::string wanted, action;
  int nth = 0;
  std::ifstream(path) >> wanted >> nth >> action;
  if (wanted.empty()) passes = 0;
  if (wanted == point && ++passes == nth) {
    passes = 0;
    unlink(path);
    if (action == "spoil" && !tensor.empty()) tensor[tensor.size() / 2] ^= 1;
    raise(SIGSTOP);
  }
  errno = error;
}

std::string Gather(const msghdr& message, size_t limit) {
  std::string bytes;
  for (const iovec& piece : std::span(message.msg_iov, message.msg_iovlen))
    bytes.append(static_cast<char*>(piece.iov_base), std::min(piece.iov_len, limit - bytes.size()));
  return bytes;
}

// Whether a gRPC message begins in `bytes` that has a generation below 128, and then only `field`.
// Its frame has a zero byte and a length of four bytes, which must agree with the field's length.
bool HasMessage(std::string_view bytes, int field) {
  constexpr size_t kLookedAt = 10;
  for (; bytes.size() >= kLookedAt; bytes.remove_prefix(1)) {
    const auto at = [&](size_t i) -> int { return static_cast<uint8_t>(bytes[i]); };
    if (at(0) != 0 || at(1) != 0 || at(2) != 0 || at(5) != 8 || at(7) != field * 8 + 2) continue;
    const int length = at(8) < 128 ? 4 + at(8) : 5 + at(8) - 128 + 128 * at(9);
    if (length == 256 * at(3) + at(4)) return true;
  }
  return false;
}

bool IsInGloo(const void* code) {
  Dl_info found = {};
  return dladdr(code, &found) != 0 &&
         std::string_view(found.dli_fname).find("libgloo") != std::string_view::npos;
}

template <typename... Arguments>
ssize_t Forward(const char* name, Arguments... arguments) {
  return reinterpret_cast<ssize_t (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

}  // namespace

// The NCCL double uses no socket, so it calls this for each tensor.
extern "C" void PassTripwire(const char* point, char* tensor, size_t bytes) {
  Pass(point, {tensor, bytes});
}

// Each function has a name of its own here, and the C library's in the object file.
extern "C" ssize_t WiredWritev(int socket, const iovec* pieces, int count) asm("writev");
extern "C" ssize_t WiredRecv(int socket, char* to, size_t size, int flags) asm("recv");
extern "C" ssize_t WiredSendmsg(int socket, const msghdr* message, int flags) asm("sendmsg");
extern "C" ssize_t WiredRecvmsg(int socket, msghdr* message, int flags) asm("recvmsg");

extern "C" ssize_t WiredWritev(int socket, const iovec* pieces, int count) {
  if (count > 1 && IsInGloo(__builtin_return_address(0))) Pass("send");
  return Forward("writev", socket, pieces, count);
}

extern "C" ssize_t WiredRecv(int socket, char* to, size_t size, int flags) {
  const ssize_t got = Forward("recv", socket, to, size, flags);
  if (got > 0 && size > kGlooHeaderBytes && IsInGloo(__builtin_return_address(0)))
    Pass("receive", {to, static_cast<size_t>(got)});
  return got;
}

extern "C" ssize_t WiredSendmsg(int socket, const msghdr* message, int flags) {
  if (HasMessage(Gather(*message, SIZE_MAX), kVote)) Pass("vote");
  return Forward("sendmsg", socket, message, flags);
}

extern "C" ssize_t WiredRecvmsg(int socket, msghdr* message, int flags) {
  const ssize_t got = Forward("recvmsg", socket, message, flags);
  if (got <= 0) return got;
  const std::string bytes = Gather(*message, got);
  if (HasMessage(bytes, kAssignment)) Pass("assignment");
  if (HasMessage(bytes, kDecision)) Pass("decision");
  if (HasMessage(bytes, kRescue)) Pass("rescue");
  return got;
}
