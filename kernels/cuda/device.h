// The CUDA back end. This header needs none of CUDA's.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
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

// Use it, and its streams, from the thread that opened it.
class Gpu : public Device {
 public:
  // The same for two processes exactly if they share a GPU.
  virtual std::string Identity() const = 0;

  // Every stream's Wait() polls them, and aborts them if it fails.
  virtual void SetPeers(std::shared_ptr<Peers> peers) = 0;
};

// Takes visible GPU number `local_rank`, going round if there are fewer. Fails with NOT_FOUND if
// there is no usable one, and with bad input if it lacks `precision`.
absl::StatusOr<std::unique_ptr<Gpu>> OpenGpu(int local_rank, DType precision);

// For a stream of a Gpu.
CUstream_st* NativeStream(Stream& stream);

}  // namespace lockstep::cuda
