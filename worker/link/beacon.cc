#include "worker/link/beacon.h"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "base/error.h"

namespace lockstep {
namespace {

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// Returns null if the name does not resolve.
Addresses Resolve(const std::string& host, int port, int flags) {
  const addrinfo hints = {.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), absl::StrCat(port).c_str(), &hints, &found) != 0) found = nullptr;
  return {found, freeaddrinfo};
}

// Returns the socket, or -1 if the attempt has failed already.
Descriptor StartConnecting(const v1::Beacon& beacon) {
  const Addresses to = Resolve(beacon.address(), beacon.port(), AI_NUMERICHOST);
  if (to == nullptr) return Descriptor();
  Descriptor link(socket(to->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const bool started =
      connect(link.get(), to->ai_addr, to->ai_addrlen) == 0 || errno == EINPROGRESS;
  return started ? std::move(link) : Descriptor();
}

bool ConnectsBy(const Descriptor& link, absl::Time deadline) {
  if (link.get() < 0) return false;
  pollfd writable = {.fd = link.get(), .events = POLLOUT};
  int ready = 0;
  do {
    const int64_t left = std::max<int64_t>(absl::ToInt64Milliseconds(deadline - absl::Now()), 0);
    ready = poll(&writable, 1, static_cast<int>(left));
  } while (ready < 0 && errno == EINTR);
  return ready == 1 && (writable.revents & POLLERR) == 0;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Beacon>> Beacon::Listen(const std::string& address) {
  const Addresses found = Resolve(address, 0, 0);
  for (const addrinfo* one = found.get(); one != nullptr; one = one->ai_next) {
    Descriptor listener(socket(one->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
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
    : socket_(std::move(socket)),
      place_(std::move(place)),
      acceptor_([this](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          const Descriptor caller(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC));
          if (caller.get() < 0 && !stop.stop_requested()) absl::SleepFor(absl::Milliseconds(10));
        }
      }) {}

Beacon::~Beacon() {
  acceptor_.request_stop();
  shutdown(socket_.get(), SHUT_RDWR);  // This wakes accept4().
}

v1::SurveyResult TakeSurvey(const v1::Survey& survey) {
  const absl::Time deadline = absl::Now() + absl::Milliseconds(survey.timeout_millis());
  std::vector<Descriptor> links;
  for (const v1::Beacon& beacon : survey.beacons()) links.push_back(StartConnecting(beacon));
  v1::SurveyResult result;
  result.set_number(survey.number());
  for (int i = 0; i < std::ssize(links); ++i) {
    if (!ConnectsBy(links[i], deadline)) result.add_unreachable(i);
  }
  return result;
}

}  // namespace lockstep
