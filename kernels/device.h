// The interface of a back end: memory, streams and events.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kernels/ops.h"
#include "kernels/tensor.h"

namespace lockstep {

inline constexpr int64_t kAlignment = 256;  // Every buffer is aligned to this many bytes.

enum class Memory : uint8_t {
  kDevice,
  // The program reads and writes this memory directly, and streams reach it with op::Copy only. On
  // a GPU it is pinned.
  kHost,
  // Streams cannot reach this memory. Unlike kHost it is never pinned, so there may be a lot of it.
  kPageable,
};

// An allocation, which is freed with its last copy. That copy must outlive all queued work that
// uses the memory.
using Buffer = std::shared_ptr<void>;

// A point in one stream's work, for another stream to wait for.
class StreamEvent {
 public:
  virtual ~StreamEvent() = default;
};

// Counts the collectives of one group that a rank has entered and left. When a step hangs, the
// coordinator compares the counts to find the rank that is behind. This class is thread-safe.
class CollectiveProgress {
 public:
  // The back end calls these when the device starts a collective and when it finishes one, which
  // may be long after the collective was queued.
  void Enter() { entered_ += frozen_ ? 0 : 1; }
  void Leave() { left_ += frozen_ ? 0 : 1; }
  // Stops the counting. Call it before an abort, which lets the device run through all queued work
  // and would hide where it was stuck.
  void Freeze() { frozen_ = true; }

  int64_t entered() const { return entered_; }
  bool inside() const { return left_ < entered_; }

 private:
  std::atomic<int64_t> entered_ = 0;
  std::atomic<int64_t> left_ = 0;
  std::atomic<bool> frozen_ = false;
};

// A queue of work that runs in order. A call may return before its work is done.
//
// The first error sticks: later work is dropped, and Wait() returns the error. So code that queues
// ops needs no error handling. A stream is used from one thread.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual void Run(const Op& op) = 0;

  // Queues work for the host, such as a transfer. `work` may run on another thread, so it must use
  // the stream that it is given, and not this one, to wait, run ops and fail. It must own all that
  // it uses, apart from tensors' memory.
  virtual void RunOnHost(std::function<void(Stream&)>&& work) { work(*this); }

  // Makes `event` stand for all work that has been queued on this stream so far.
  virtual void Record(StreamEvent& event) = 0;
  // Holds later work back until the work that `event` now stands for is done. An event that was
  // never recorded holds nothing back.
  virtual void WaitFor(const StreamEvent& event) = 0;

  // Blocks until all queued work is done. Only then may its results be read from host memory.
  virtual absl::Status Wait(absl::Time deadline) = 0;

  // Keeps `status` as the stream's error, unless it is OK or there already is one.
  void Fail(const absl::Status& status) { status_.Update(status); }
  const absl::Status& status() const { return status_; }

  // These add up how long the stream or its user has been blocked on other ranks, up to the last
  // Wait(). Waits for the rank's own device do not count.
  void CountBlocked(absl::Duration time) { blocked_ += time; }
  void CountBlocked(std::chrono::steady_clock::time_point since) {
    blocked_ += absl::FromChrono(std::chrono::steady_clock::now() - since);
  }
  absl::Duration blocked() const { return blocked_; }

 private:
  absl::Status status_;
  absl::Duration blocked_;
};

// Bounds on the ops that a stream will run, from which a device sizes its workspace.
struct Workload {
  DType dtype = DType::kF32;  // The model's precision.
  int64_t sequences = 0;      // The sequences in a micro-batch.
  int64_t length = 0;
  int64_t heads = 0;
  int64_t head_width = 0;
  int64_t widest = 0;        // The most columns of any activation, logits included.
  int64_t largest_scan = 0;  // The most elements in one op::Scan.
  int64_t norm_width = 0;    // The most columns of a norm. 0 stands for `widest`.

  // Fused attention builds its plans in advance, from the remaining fields. They mean the same as
  // in op::Attention.
  int64_t kv_heads = 0;  // 0 stands for `heads`.
  float attention_scale = 0;
  int64_t window = 0;
  // The documents in a micro-batch, empty ones included, or 0 if sequences are not packed.
  int64_t documents = 0;
  int64_t longest_document = 0;
  bool also_without_window = false;  // Some layers have `window`, and the others have none.

  // Returns one workload for each window that the layers have.
  std::vector<Workload> ByWindow() const {
    std::vector<Workload> all(also_without_window ? 2 : 1, *this);
    for (Workload& one : all) one.also_without_window = false;
    if (also_without_window) all.back().window = 0;
    return all;
  }
};

// One CPU or GPU, on which a rank allocates its memory and runs its ops.
class Device {
 public:
  virtual ~Device() = default;

  // Returns a description for the log, such as "cpu (AVX2, 2 threads)".
  virtual std::string Description() const = 0;

  // Devices that return the same text compute the same bits. It is empty if that is not known.
  virtual std::string Arithmetic() const { return ""; }

  // Returns how many bytes this rank can count on allocating. The answer does not depend on what is
  // free just now.
  virtual int64_t MemoryBytes() const = 0;

  // Whether the program may read device memory directly, when no queued work writes it.
  virtual bool IsHost() const { return false; }

  // Returns memory whose contents are unspecified, or an OutOfMemoryError.
  virtual absl::StatusOr<Buffer> Allocate(int64_t bytes, Memory memory) = 0;

  // Returns how much workspace NewStream needs for the ops of `workload`.
  virtual int64_t WorkspaceBytes(const Workload& workload) const = 0;

  // Returns a stream for any op. The caller owns `workspace`: aligned device memory that this
  // stream alone uses as scratch, and that must outlive it, as must the device. An op that needs
  // more than there is fails the stream.
  virtual absl::StatusOr<std::unique_ptr<Stream>> NewStream(Tensor workspace) = 0;

  // Returns a stream for collectives, op::Copy and op::Add, which run while another stream
  // computes.
  virtual absl::StatusOr<std::unique_ptr<Stream>> NewSideStream() { return NewStream(Tensor()); }

  virtual absl::StatusOr<std::unique_ptr<StreamEvent>> NewEvent() = 0;
};

}  // namespace lockstep
