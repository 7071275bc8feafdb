// Tracks when a CUDA stream waits for other ranks, from events on either side of each wait.
#pragma once

#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "base/mutex.h"
#include "kernels/cuda/queue.h"
#include "kernels/device.h"

namespace lockstep::cuda {

// The host queues work far ahead of the GPU, so what it has queued says nothing of where a rank is,
// or of where its time went.
//
// Call its methods from the stream's thread. That thread may be blocked in a launch, so the log has
// a watcher thread that keeps the progress fresh. The thread that sends heartbeats cannot do that
// job, since a call into the driver can block too. `queue` must outlive the log.
class WaitLog {
 public:
  WaitLog(int gpu, Queue& queue) : gpu_(gpu), queue_(queue) {}
  ~WaitLog();

  // Calls `wait` between two events. `wait` queues something that waits for peers, and returns
  // whether it could. `progress` may be null. A failure of CUDA is left in the queue.
  void Around(std::shared_ptr<CollectiveProgress> progress, absl::FunctionRef<bool()> wait);

  // Returns the total time of the waits that have ended since the last call.
  absl::Duration TakeTime();

 private:
  struct Span {
    cudaEvent_t begin, end;  // `end` is null until it has been recorded.
    std::shared_ptr<CollectiveProgress> progress;
    bool entered = false;
  };

  cudaEvent_t RecordEvent();  // Returns null if CUDA fails.
  // Accounts for the spans that the GPU has entered or left since the last call.
  void CatchUp() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Runs on `watcher_`, and calls CatchUp() at intervals until the log is destroyed.
  void Watch();

  const int gpu_;
  Queue& queue_;
  std::vector<cudaEvent_t> all_events_;

  Mutex mutex_;
  CondVar stop_requested_;
  std::deque<Span> spans_ ABSL_GUARDED_BY(mutex_);
  std::vector<cudaEvent_t> free_events_ ABSL_GUARDED_BY(mutex_);
  absl::Duration time_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread watcher_;  // The first collective starts it.
};

}  // namespace lockstep::cuda
