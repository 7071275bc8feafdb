#include "kernels/cpu/streams.h"

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include "kernels/cpu/kernels.h"

namespace lockstep::cpu {
namespace {

// A stream's status when it reached a point. Empty if it has been there all along.
using Mark = std::shared_future<absl::Status>;

struct CpuEvent final : StreamEvent {
  Mark mark;
};

// Each piece of host work has a deadline of its own, so this wait ends too.
void Await(const Mark& mark, Stream& stream) {
  if (!mark.valid() || !stream.status().ok()) return;
  const auto begun = std::chrono::steady_clock::now();
  stream.Fail(mark.get());
  stream.CountBlocked(begun);
}

class DirectStream final : public Stream {
 public:
  explicit DirectStream(Team team) : team_(team) {}

  void Run(const Op& op) override {
    if (status().ok()) Fail(std::visit([&](const auto& one) { return cpu::Run(one, team_); }, op));
  }

  void Record(StreamEvent& event) override { static_cast<CpuEvent&>(event).mark = {}; }
  void WaitFor(const StreamEvent& event) override {
    Await(static_cast<const CpuEvent&>(event).mark, *this);
  }
  absl::Status Wait(absl::Time) override { return status(); }

 private:
  Team team_;
};

class ThreadStream final : public Stream {
 public:
  void Run(const Op& op) override {
    CHECK(std::holds_alternative<op::Copy>(op) || std::holds_alternative<op::Add>(op));
    RunOnHost([op](Stream& stream) { stream.Run(op); });
  }

  void RunOnHost(std::function<void(Stream&)>&& work) override {
    const std::scoped_lock lock(mutex_);
    Fail(failure_);  // So that the user learns of it before the next wait.
    if (!status().ok()) return;
    queue_.push_back(std::move(work));
    changed_.notify_one();
  }

  void Record(StreamEvent& event) override { static_cast<CpuEvent&>(event).mark = MarkTheEnd(); }

  void WaitFor(const StreamEvent& event) override {
    if (const Mark& mark = static_cast<const CpuEvent&>(event).mark; mark.valid())
      RunOnHost([mark](Stream& stream) { Await(mark, stream); });
  }

  absl::Status Wait(absl::Time deadline) override {
    const Mark end = MarkTheEnd();
    const bool done = end.wait_until(absl::ToChronoTime(deadline)) == std::future_status::ready;
    Fail(done ? end.get() : absl::DeadlineExceededError("a transfer did not end in time"));
    return status();
  }

 private:
  Mark MarkTheEnd() {
    const auto reached = std::make_shared<std::promise<absl::Status>>();
    RunOnHost([reached](Stream& stream) { reached->set_value(stream.status()); });
    if (!status().ok()) reached->set_value(status());  // Nothing was queued.
    return reached->get_future();
  }

  void Serve(const std::stop_token& stop) {
    DirectStream direct(Team(1, Tensor()));
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [&] { return !queue_.empty(); }) && !stop.stop_requested()) {
      const std::function<void(Stream&)> work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      work(direct);
      lock.lock();
      failure_ = direct.status();
    }
  }

  std::mutex mutex_;  // Guards the next three.
  std::condition_variable_any changed_;
  std::deque<std::function<void(Stream&)>> queue_;
  absl::Status failure_;
  std::jthread thread_{[this](const std::stop_token& stop) { Serve(stop); }};
};

}  // namespace

std::unique_ptr<Stream> NewDirectStream(Team team) { return std::make_unique<DirectStream>(team); }
std::unique_ptr<Stream> NewThreadStream() { return std::make_unique<ThreadStream>(); }
std::unique_ptr<StreamEvent> NewStreamEvent() { return std::make_unique<CpuEvent>(); }

}  // namespace lockstep::cpu
