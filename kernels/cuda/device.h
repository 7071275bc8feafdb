// The CUDA back end. This header needs none of CUDA's.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/cuda/fused_layout.h"
#include "kernels/device.h"

struct CUstream_st;

namespace lockstep::cuda {

// Work that other ranks take part in. A stream that waits for a dead peer raises no error itself.
class Peers {
 public:
  virtual ~Peers() = default;
  virtual absl::Status Poll() = 0;
  virtual void Abort() = 0;  // Ends that work, so that the streams can drain.
};

// Whether GELU and its gradient are computed as cuBLASLt stores a product, or by our own kernels.
enum class GeluEpilogues : uint8_t {
  kNever,
  kWherePossible,
  kAlways,  // An op for which cuBLASLt has no algorithm fails with UNIMPLEMENTED.
};

// A GPU that the process can see. Describing one takes none of its memory.
struct Card {
  int index = 0;             // Among the visible ones.
  std::string uuid;          // The same in every process.
  int architecture = 0;      // As in sm_90.
  int64_t memory_bytes = 0;  // As Device::MemoryBytes.
  bool held = false;         // This process opened it last, and so has memory on it until it exits.
};

// Use it, and its streams, from the thread that opened it.
class Gpu : public Device {
 public:
  // The same for two processes exactly if they share a GPU.
  virtual std::string Identity() const = 0;

  // Every stream's Wait() polls them, and aborts them if it fails.
  virtual void SetPeers(std::shared_ptr<Peers> peers) = 0;

  virtual const Card& card() const = 0;

  // These three choose fast paths without checking them. probe.h checks them first.
  //
  // From now on, ops of the layout's shape go to cuDNN, and WorkspaceBytes allows for that. Fails
  // with UNIMPLEMENTED, and the reason, if they cannot.
  virtual absl::Status FuseAttention(const FusedLayout& layout) = 0;
  virtual void ChunkAttention() = 0;  // Undoes that, for every shape.
  virtual void Use(GeluEpilogues epilogues) = 0;

  // From now on the backward pass of every norm takes two passes, which add in another order.
  virtual void UseTwoPassNorms() = 0;

  // As MemoryBytes, less what other processes hold just now.
  virtual absl::StatusOr<int64_t> FreeMemoryBytes() const = 0;
};

// Takes visible GPU number `local_rank`, going round if there are fewer. Fails with NOT_FOUND if
// there is no usable one, and with bad input if it lacks `precision`.
absl::StatusOr<std::unique_ptr<Gpu>> OpenGpu(int local_rank, DType precision);

// The GPUs that this process could train on, best first: the one that it holds, and then from the
// one that OpenGpu would take. Fails as OpenGpu does.
absl::StatusOr<std::vector<Card>> ListGpus(int local_rank, DType precision);

// The version of cuDNN, as 91900 for 9.19.0, or why there is none to use.
absl::StatusOr<int> UsableCudnn();

// These two are for a stream of a Gpu.
CUstream_st* NativeStream(Stream& stream);

// Calls `queue`, which puts one collective on the stream, and fails the stream if that fails.
// `progress` then follows the GPU into and out of the collective, and its time counts as blocked.
void QueueCollective(Stream& stream, std::shared_ptr<CollectiveProgress> progress,
                     absl::FunctionRef<absl::Status()> queue);

}  // namespace lockstep::cuda
