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

// The collectives that a GPU's streams may be waiting on. A stream that waits for a dead peer
// raises no error itself, so Stream::Wait() polls this for one.
class Peers {
 public:
  virtual ~Peers() = default;
  virtual absl::Status Poll() = 0;
  virtual void Abort() = 0;  // Ends all collectives, so that the streams can finish.
};

// Whether GELU and its gradient are computed as cuBLASLt stores a product, or by our own kernels.
enum class GeluEpilogues : uint8_t {
  kNever,
  kWherePossible,
  kAlways,  // An op for which cuBLASLt has no algorithm fails with an UnsupportedError.
};

// A GPU that the process can see. Describing one takes none of its memory.
struct Card {
  int index = 0;             // Its number among the visible GPUs.
  std::string uuid;          // It is the same in every process.
  int architecture = 0;      // 90 stands for sm_90.
  int64_t memory_bytes = 0;  // What Device::MemoryBytes would return.
  // True for the GPU that this process opened last, on which it holds memory until it exits.
  bool held = false;
};

// A CUDA device. Use it, and its streams, only from the thread that opened it.
class Gpu : public Device {
 public:
  // Returns a name that is the same for two processes exactly if they share a GPU.
  virtual std::string Identity() const = 0;

  // From now on, every stream's Wait() polls `peers`, and aborts them if the wait fails.
  virtual void SetPeers(std::shared_ptr<Peers> peers) = 0;

  virtual const Card& card() const = 0;

  // The next three methods choose fast paths without checking them. Use probe.h to check them
  // first.
  //
  // From now on, ops of the layout's shape go to cuDNN, and WorkspaceBytes allows for that. Returns
  // an UnsupportedError with the reason if cuDNN cannot run them.
  virtual absl::Status FuseAttention(const FusedLayout& layout) = 0;
  virtual void ChunkAttention() = 0;  // Undoes FuseAttention, for every shape.
  virtual void Use(GeluEpilogues epilogues) = 0;

  // For a run that the first release began, which must keep its bits. From now on the backward pass
  // of every norm takes two passes, and a 16-bit weight gradient may be rounded twice.
  virtual void UseFirstArithmetic() = 0;

  // Returns MemoryBytes(), less what other processes hold just now.
  virtual absl::StatusOr<int64_t> FreeMemoryBytes() const = 0;
};

// Opens visible GPU number `local_rank`, modulo the number of GPUs. Returns a NoGpuError if there
// is no usable one, and an error of the job's if it lacks `precision`.
absl::StatusOr<std::unique_ptr<Gpu>> OpenGpu(int local_rank, DType precision);

// Returns the GPUs that this process could train on, best first: the one that it holds, and then
// the rest in order, starting with the one that OpenGpu would take. Fails as OpenGpu does.
absl::StatusOr<std::vector<Card>> ListGpus(int local_rank, DType precision);

// Returns the version of cuDNN, as 91900 for 9.19.0, or why there is none to use.
absl::StatusOr<int> UsableCudnn();

// Returns CUDA's handle of a stream. Here and below, `stream` must come from a Gpu.
CUstream_st* NativeStream(Stream& stream);

// Calls `queue`, which puts one collective on the stream, and fails the stream if that fails.
// `progress` then follows the GPU into and out of the collective, and its time counts as blocked.
void QueueCollective(Stream& stream, std::shared_ptr<CollectiveProgress> progress,
                     absl::FunctionRef<absl::Status()> queue);

}  // namespace lockstep::cuda
