#include "kernels/cuda/wait_log.h"

#include <chrono>
#include <utility>

namespace lockstep::cuda {
namespace {

constexpr std::chrono::milliseconds kWatchPeriod{100};

}  // namespace

WaitLog::~WaitLog() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  stop_requested_.NotifyOne();
  if (watcher_.joinable()) watcher_.join();
  for (cudaEvent_t event : all_events_) cudaEventDestroy(event);
}

void WaitLog::Around(std::shared_ptr<CollectiveProgress> progress, absl::FunctionRef<bool()> wait) {
  if (progress != nullptr && !watcher_.joinable()) watcher_ = std::thread([this] { Watch(); });
  cudaEvent_t begin = RecordEvent();
  if (begin == nullptr) return;
  {
    const MutexLock lock(mutex_);
    spans_.push_back({begin, nullptr, std::move(progress)});
  }
  if (!wait()) return;
  cudaEvent_t end = RecordEvent();
  const MutexLock lock(mutex_);
  spans_.back().end = end;
}

absl::Duration WaitLog::TakeTime() {
  const MutexLock lock(mutex_);
  CatchUp();
  return std::exchange(time_, absl::ZeroDuration());
}

// Events are reused, so a steady step creates none.
cudaEvent_t WaitLog::RecordEvent() {
  cudaEvent_t event = nullptr;
  {
    const MutexLock lock(mutex_);
    if (free_events_.empty()) CatchUp();
    if (!free_events_.empty()) {
      event = free_events_.back();
      free_events_.pop_back();
    }
  }
  if (event == nullptr && queue_.error == cudaSuccess) {
    queue_.error = cudaEventCreateWithFlags(&event, cudaEventDefault);
    if (queue_.error == cudaSuccess) all_events_.push_back(event);
  }
  if (queue_.error == cudaSuccess) queue_.error = cudaEventRecord(event, queue_.stream);
  return queue_.error == cudaSuccess ? event : nullptr;
}

// A CUDA error only stops the catching up. The stream's own Wait() reports the error.
void WaitLog::CatchUp() {
  for (; !spans_.empty(); spans_.pop_front()) {
    Span& span = spans_.front();
    if (!span.entered) {
      if (cudaEventQuery(span.begin) != cudaSuccess) return;
      span.entered = true;
      if (span.progress != nullptr) span.progress->Enter();
    }
    float milliseconds = 0;
    if (span.end == nullptr || cudaEventQuery(span.end) != cudaSuccess ||
        cudaEventElapsedTime(&milliseconds, span.begin, span.end) != cudaSuccess)
      return;
    if (span.progress != nullptr) span.progress->Leave();
    time_ += absl::Milliseconds(milliseconds);
    free_events_.insert(free_events_.end(), {span.begin, span.end});
  }
}

void WaitLog::Watch() {
  if (cudaSetDevice(gpu_) != cudaSuccess) return;  // Every thread starts on GPU 0.
  const MutexLock lock(mutex_);
  while (!stopping_) {
    if (!stop_requested_.WaitUntil(mutex_, std::chrono::steady_clock::now() + kWatchPeriod))
      CatchUp();
  }
}

}  // namespace lockstep::cuda
