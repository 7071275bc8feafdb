// Collectives between GPUs, over NCCL. This header needs none of NCCL's.
#pragma once

#include <cstdlib>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/strings/match.h"
#include "absl/time/time.h"
#include "kernels/cuda/device.h"
#include "worker/collectives/group.h"

namespace lockstep {

// Asks NCCL for sums and launches in a repeatable order, unless the user's environment says
// otherwise. Call it before the process has a second thread.
void SetNcclDefaults();

// Unless `deterministic`, lets NCCL pick its fastest algorithms, by undoing that part of
// SetNcclDefaults(). Call it before each generation's first use of NCCL. NCCL reads some settings
// only once, so if `deterministic` differs from the first call's, the process exits with 1, to be
// restarted.
void ChooseNcclAlgorithms(bool deterministic);

// Whether NCCL is held to its ring algorithm, by those defaults or by the user's own setting.
inline bool NcclUsesOnlyRings() {
  const char* algorithms = std::getenv("NCCL_ALGO");
  return algorithms != nullptr && absl::EqualsIgnoreCase(algorithms, "Ring");
}

// Returns 22903 for version 2.29.3, and 0 in a build without CUDA.
int NcclVersion();

// Marks the host errors in which the system refused NCCL something, such as a socket or shared
// memory. A peer that has just died causes those too, and only the coordinator can tell which it
// is.
inline constexpr char kRefusedByTheSystem[] = "lockstep/refused-by-the-system";

inline bool WasRefusedByTheSystem(const absl::Status& host_error) {
  return host_error.GetPayload(kRefusedByTheSystem).has_value();
}

// Owns all of one rank's communicators. Aborting any of its groups aborts them all, since NCCL can
// hang if only some are aborted.
class Nccl {
 public:
  // `timeout` limits how long connecting may take, and how long NCCL may take to accept an
  // operation.
  static std::shared_ptr<Nccl> Start(cuda::Gpu& gpu, absl::Duration timeout);
  virtual ~Nccl() = default;

  // Blocks until all members are connected, or the generation ends. No two members may share a GPU.
  // The group rounds 16-bit sums at each hop of NCCL's ring.
  virtual absl::StatusOr<std::unique_ptr<Group>> Connect(const std::string& name, Axis axis,
                                                         Rendezvous& rendezvous) = 0;
};

}  // namespace lockstep
