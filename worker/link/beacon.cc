#include "worker/link/beacon.h"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <deque>
#include <optional>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "base/error.h"
#include "base/net.h"

namespace lockstep {
namespace {

constexpr size_t kMostCallers = 64;

// A link with a wrong MTU passes a handshake and loses full packets. This is more than a jumbo
// frame holds, and less than TCP sends before it first waits for an answer.
using Payload = std::array<char, 12'000>;

// Returns the socket, or -1 if the attempt has failed already.
Descriptor StartConnecting(const v1::Beacon& beacon) {
  const SocketAddresses to = Resolve({beacon.address(), beacon.port()},
                                     {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM});
  if (to == nullptr) return Descriptor();
  Descriptor link(socket(to->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const bool started =
      connect(link.get(), to->ai_addr, to->ai_addrlen) == 0 || errno == EINPROGRESS;
  return started ? std::move(link) : Descriptor();
}

// One connection of a survey.
class Probe {
 public:
  explicit Probe(const v1::Beacon& beacon) : link_(StartConnecting(beacon)) {}

  // Its descriptor is -1 once the probe is over.
  pollfd Awaited() const {
    return {.fd = link_.get(), .events = static_cast<int16_t>(awaited_bytes_ ? POLLIN : POLLOUT)};
  }
  bool reached() const { return reached_; }

  void OnReady() {
    Payload bytes = {};
    if (!awaited_bytes_) {
      awaited_bytes_ = send(link_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
      // Only a beacon that has accepted the connection can reset it.
      reached_ = *awaited_bytes_ < 0 && (errno == ECONNRESET || errno == EPIPE);
      if (*awaited_bytes_ < 0) link_ = Descriptor();
      return;
    }
    const ssize_t echoed = recv(link_.get(), bytes.data(), bytes.size(), 0);
    if (echoed < 0 && errno == EAGAIN) return;
    *awaited_bytes_ -= echoed;
    // A beacon with too many callers hangs up, which is an answer too.
    reached_ = echoed <= 0 || *awaited_bytes_ <= 0;
    if (reached_) link_ = Descriptor();
  }

 private:
  Descriptor link_;
  std::optional<ssize_t> awaited_bytes_;  // Set once the payload is sent.
  bool reached_ = false;
};

// Returns false if the caller has hung up, or does not read its echo.
bool EchoOnce(const Descriptor& caller) {
  Payload bytes = {};
  const ssize_t count = recv(caller.get(), bytes.data(), bytes.size(), 0);
  return count > 0 && send(caller.get(), bytes.data(), count, MSG_NOSIGNAL) == count;
}

// Waits for no caller, so that idle ones cannot make this host look cut off.
void Echo(const std::stop_token& stop, const Descriptor& listener) {
  std::deque<Descriptor> callers;
  while (!stop.stop_requested()) {
    std::vector<pollfd> waits;
    waits.reserve(callers.size() + 1);
    for (const Descriptor& caller : callers)
      waits.push_back({.fd = caller.get(), .events = POLLIN});
    waits.push_back({.fd = listener.get(), .events = POLLIN});
    if (poll(waits.data(), waits.size(), -1) < 0) continue;
    for (size_t i = 0; i < callers.size(); ++i) {
      if (waits[i].revents != 0 && !EchoOnce(callers[i])) callers[i] = Descriptor();
    }
    std::erase_if(callers, [](const Descriptor& caller) { return caller.get() < 0; });
    if (waits.back().revents == 0 || stop.stop_requested()) continue;
    if (callers.size() == kMostCallers) callers.pop_front();
    callers.emplace_back(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (callers.back().get() < 0) absl::SleepFor(absl::Milliseconds(10));
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Beacon>> Beacon::Listen(const std::string& address) {
  const SocketAddresses found = Resolve({address}, {.ai_socktype = SOCK_STREAM});
  for (const addrinfo* one = found.get(); one != nullptr; one = one->ai_next) {
    Descriptor listener(socket(one->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    sockaddr_storage storage = {};
    auto* own = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof storage;
    char host[NI_MAXHOST];
    char service[NI_MAXSERV];
    int port = 0;
    if (bind(listener.get(), one->ai_addr, one->ai_addrlen) != 0 ||
        listen(listener.get(), SOMAXCONN) != 0 || getsockname(listener.get(), own, &size) != 0 ||
        getnameinfo(own, size, host, sizeof host, service, sizeof service,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0 ||
        !absl::SimpleAtoi(service, &port))
      continue;
    v1::Beacon place;
    place.set_address(host);
    place.set_port(port);
    return std::unique_ptr<Beacon>(new Beacon(std::move(listener), std::move(place)));
  }
  return HostError("cannot listen for peers on ", address,
                   ". Give --address an address of this host.");
}

Beacon::Beacon(Descriptor socket, v1::Beacon place)
    : socket_(std::move(socket)), place_(std::move(place)), echo_(Echo, std::cref(socket_)) {}

Beacon::~Beacon() {
  echo_.request_stop();
  shutdown(socket_.get(), SHUT_RDWR);  // This wakes poll().
}

v1::SurveyResult TakeSurvey(const v1::Survey& survey) {
  const absl::Time deadline = absl::Now() + absl::Milliseconds(survey.timeout_millis());
  std::vector<Probe> probes(survey.beacons().begin(), survey.beacons().end());
  while (absl::Now() < deadline) {
    std::vector<pollfd> waits;
    std::ranges::transform(probes, std::back_inserter(waits), &Probe::Awaited);
    if (std::ranges::all_of(waits, [](const pollfd& wait) { return wait.fd < 0; })) break;
    const int64_t left = absl::ToInt64Milliseconds(deadline - absl::Now());
    poll(waits.data(), waits.size(), static_cast<int>(std::max<int64_t>(left, 1)));
    for (size_t i = 0; i < probes.size(); ++i) {
      if (waits[i].revents != 0) probes[i].OnReady();
    }
  }
  v1::SurveyResult result;
  result.set_number(survey.number());
  for (int i = 0; i < std::ssize(probes); ++i) {
    if (!probes[i].reached()) result.add_unreachable(i);
  }
  return result;
}

}  // namespace lockstep
