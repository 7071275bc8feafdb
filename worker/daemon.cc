#include "worker/daemon.h"

#include <netdb.h>
#include <sys/socket.h>

#include "absl/strings/strip.h"
#include "base/exit_code.h"
#include "base/file.h"
#include "base/status_macros.h"
#include "worker/backend.h"
#include "worker/coordinator_link.h"
#include "worker/trainer.h"

namespace lockstep {
namespace {

// Connecting a datagram socket sends nothing. It only makes the kernel choose a route.
absl::StatusOr<std::string> AddressTowards(const HostPort& peer) {
  const std::string host(absl::StripSuffix(absl::StripPrefix(peer.host, "["), "]"));
  const addrinfo hints = {.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), absl::StrCat(peer.port).c_str(), &hints, &found) != 0)
    found = nullptr;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  for (const addrinfo* one = found; one != nullptr; one = one->ai_next) {
    const Descriptor probe(socket(one->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    sockaddr_storage storage = {};
    auto* local = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof storage;
    char name[NI_MAXHOST];
    if (connect(probe.get(), one->ai_addr, one->ai_addrlen) == 0 &&
        getsockname(probe.get(), local, &size) == 0 &&
        getnameinfo(local, size, name, sizeof name, nullptr, 0, NI_NUMERICHOST) == 0) {
      return name;
    }
  }
  return BadInput("cannot tell which address of this host leads to ", peer.host,
                  ". Name it with --address.");
}

absl::Status Train(const WorkerOptions& options, CoordinatorLink& link, Backend& backend,
                   std::unique_ptr<Trainer>& trainer) {
  ASSIGN_OR_RETURN(const v1::Assignment assignment, link.AwaitAssignment());
  link.SetProgress(0, v1::PHASE_LOADING);
  ASSIGN_OR_RETURN(const std::string address,
                   options.address.empty() ? AddressTowards(options.coordinator) : options.address);
  ASSIGN_OR_RETURN(backend, OpenBackend(assignment, address, link));
  link.Watch(backend.groups.tensor);
  link.Watch(backend.groups.data);
  ASSIGN_OR_RETURN(trainer, Trainer::Create(assignment.job(), assignment.rank(), *backend.device));
  ASSIGN_OR_RETURN(v1::StepOrder order, link.ReportReady(backend.description));

  while (true) {
    link.SetProgress(order.step(), v1::PHASE_COMPUTING);
    ASSIGN_OR_RETURN(const v1::Vote vote, trainer->ComputeVote(order, backend.groups));
    ASSIGN_OR_RETURN(const v1::Decision decision, link.Submit(vote));
    trainer->Apply(decision);
    if (decision.has_checkpoint()) {
      link.SetProgress(order.step(), v1::PHASE_CHECKPOINTING);
      link.ReportShard(trainer->WriteShard(decision));
    }
    if (!decision.has_next()) return absl::OkStatus();
    order = decision.next();
  }
}

}  // namespace

absl::StatusOr<v1::Finish> RunWorker(const WorkerOptions& options) {
  ASSIGN_OR_RETURN(std::unique_ptr<Channel> channel,
                   Channel::Open(options.coordinator, options.connect_timeout));
  CoordinatorLink link(std::move(channel), options.connect_timeout);
  // These outlast the run: freeing device memory waits for the device, which may be waiting for a
  // peer until the link aborts the groups.
  Backend backend;
  std::unique_ptr<Trainer> trainer;
  if (const absl::Status status = Train(options, link, backend, trainer); !status.ok())
    link.ReportFailure(status);
  return link.AwaitFinish();
}

}  // namespace lockstep
