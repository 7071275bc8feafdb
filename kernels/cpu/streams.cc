#include "kernels/cpu/streams.h"

#include <deque>
#include <future>
#include <thread>
#include <utility>

#include "base/mutex.h"
#include "kernels/errors.h"

namespace lockstep::cpu {
namespace {

// A point in a stream's work, which yields the stream's status once the stream gets there. An empty
// mark stands for a point that has already been reached.
using Mark = std::shared_future<absl::Status>;

struct CpuEvent final : StreamEvent {
  Mark mark;
};

// Blocks until `mark` is reached, and passes its error on to `stream`. It needs no deadline, since
// each piece of host work before the mark has its own.
void Await(const Mark& mark, Stream& stream) {
  if (!mark.valid() || !stream.status().ok()) return;
  const auto begun = std::chrono::steady_clock::now();
  stream.Fail(mark.get());
  stream.CountBlocked(begun);
}

class DirectStream final : public Stream {
 public:
  explicit DirectStream(OpRunner run) : run_(std::move(run)) {}

  void Run(const Op& op) override {
    if (status().ok()) Fail(run_(op));
  }

  void Record(StreamEvent& event) override { static_cast<CpuEvent&>(event).mark = {}; }
  void WaitFor(const StreamEvent& event) override {
    Await(static_cast<const CpuEvent&>(event).mark, *this);
  }
  absl::Status Wait(absl::Time) override { return status(); }

 private:
  const OpRunner run_;
};

// The user's thread queues work, and the stream's own thread hands each piece a DirectStream. That
// one holds the first error, which reaches the user through `failure_` and through marks.
class ThreadStream final : public Stream {
 public:
  explicit ThreadStream(OpRunner run) : thread_([this, run = std::move(run)] { Serve(run); }) {}

  ~ThreadStream() override {
    {
      const MutexLock lock(mutex_);
      stopping_ = true;
    }
    changed_.NotifyOne();
    thread_.join();
  }

  void Run(const Op& op) override {
    CHECK(std::holds_alternative<op::Copy>(op) || std::holds_alternative<op::Add>(op));
    RunOnHost([op](Stream& stream) { stream.Run(op); });
  }

  void RunOnHost(std::function<void(Stream&)>&& work) override {
    const MutexLock lock(mutex_);
    Fail(failure_);  // The user learns of a failure here, without having to wait.
    if (!status().ok()) return;
    queue_.push_back(std::move(work));
    changed_.NotifyOne();
  }

  void Record(StreamEvent& event) override { static_cast<CpuEvent&>(event).mark = MarkTheEnd(); }

  void WaitFor(const StreamEvent& event) override {
    if (const Mark& mark = static_cast<const CpuEvent&>(event).mark; mark.valid())
      RunOnHost([mark](Stream& stream) { Await(mark, stream); });
  }

  absl::Status Wait(absl::Time deadline) override {
    const Mark end = MarkTheEnd();
    const bool done = end.wait_until(absl::ToChronoTime(deadline)) == std::future_status::ready;
    Fail(done ? end.get() : StreamTimeoutError("a transfer did not end in time"));
    return status();
  }

 private:
  using Work = std::function<void(Stream&)>;

  // Returns a mark that becomes ready when all work queued so far is done.
  Mark MarkTheEnd() {
    const auto reached = std::make_shared<std::promise<absl::Status>>();
    RunOnHost([reached](Stream& stream) { reached->set_value(stream.status()); });
    if (!status().ok()) reached->set_value(status());  // A failed stream queues nothing.
    return reached->get_future();
  }

  void Serve(const OpRunner& run) {
    DirectStream direct(run);
    while (const Work work = TakeWork(direct.status())) work(direct);
  }

  // Publishes how the work so far has gone, and blocks until there is more. Returns an empty
  // function once the stream is being destroyed.
  Work TakeWork(const absl::Status& so_far) {
    const MutexLock lock(mutex_);
    failure_ = so_far;
    while (queue_.empty() && !stopping_) changed_.Wait(mutex_);
    if (stopping_) return nullptr;
    Work work = std::move(queue_.front());
    queue_.pop_front();
    return work;
  }

  Mutex mutex_;
  CondVar changed_;
  std::deque<Work> queue_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;  // It is the last member, so that it starts after the others exist.
};

}  // namespace

std::unique_ptr<Stream> NewDirectStream(OpRunner run) {
  return std::make_unique<DirectStream>(std::move(run));
}
std::unique_ptr<Stream> NewThreadStream(OpRunner run) {
  return std::make_unique<ThreadStream>(std::move(run));
}
std::unique_ptr<StreamEvent> NewStreamEvent() { return std::make_unique<CpuEvent>(); }

}  // namespace lockstep::cpu
