// The coordinator's end of a worker's channels, played by a test.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/mutex.h"
#include "worker/link/channel.h"

namespace lockstep {

// One stream. It is thread-safe. Its waits have no deadline, so a message that never comes makes
// the test time out.
class FakeStream {
 public:
  // Returns the worker's next message that is not a heartbeat.
  v1::WorkerMessage AwaitMessage() { return AwaitFrom(Queue::kMessages); }
  v1::WorkerMessage AwaitHeartbeat() { return AwaitFrom(Queue::kHeartbeats); }

  void Send(v1::CoordinatorMessage message) {
    const MutexLock lock(mutex_);
    to_worker_.push_back(std::move(message));
    changed_.NotifyAll();
  }

  // The worker reads what has been sent, and then gets this error.
  void End(ErrorClass error_class = ErrorClass::kPassing, std::string why = "it broke") {
    const MutexLock lock(mutex_);
    if (!ending_) ending_.emplace(error_class, std::move(why));
    changed_.NotifyAll();
  }

  // From now on, the write of a vote blocks until the stream ends, as on a dead connection.
  void BlockVotes() {
    const MutexLock lock(mutex_);
    votes_block_ = true;
  }

 private:
  friend class FakeChannel;
  enum class Queue { kMessages, kHeartbeats };

  v1::WorkerMessage AwaitFrom(Queue which) {
    const MutexLock lock(mutex_);
    std::deque<v1::WorkerMessage>& queue = which == Queue::kHeartbeats ? heartbeats_ : messages_;
    while (queue.empty()) changed_.Wait(mutex_);
    v1::WorkerMessage message = std::move(queue.front());
    queue.pop_front();
    return message;
  }

  Mutex mutex_;
  CondVar changed_;
  std::deque<v1::WorkerMessage> messages_ ABSL_GUARDED_BY(mutex_);
  std::deque<v1::WorkerMessage> heartbeats_ ABSL_GUARDED_BY(mutex_);
  std::deque<v1::CoordinatorMessage> to_worker_ ABSL_GUARDED_BY(mutex_);
  // It is no absl::Status, whose count of references ThreadSanitizer cannot follow.
  std::optional<std::pair<ErrorClass, std::string>> ending_ ABSL_GUARDED_BY(mutex_);
  bool votes_block_ ABSL_GUARDED_BY(mutex_) = false;
};

// The worker's end of a FakeStream.
class FakeChannel final : public Channel {
 public:
  explicit FakeChannel(FakeStream& stream) : stream_(stream) {}

  void Write(const v1::WorkerMessage& message) override {
    const MutexLock lock(stream_.mutex_);
    (message.has_heartbeat() ? stream_.heartbeats_ : stream_.messages_).push_back(message);
    stream_.changed_.NotifyAll();
    while (stream_.votes_block_ && message.has_vote() && !stream_.ending_)
      stream_.changed_.Wait(stream_.mutex_);
  }

  absl::StatusOr<v1::CoordinatorMessage> Read() override {
    const MutexLock lock(stream_.mutex_);
    while (stream_.to_worker_.empty()) {
      if (stream_.ending_) return MakeError(stream_.ending_->first, stream_.ending_->second);
      stream_.changed_.Wait(stream_.mutex_);
    }
    v1::CoordinatorMessage message = std::move(stream_.to_worker_.front());
    stream_.to_worker_.pop_front();
    return message;
  }

  void Cancel() override { stream_.End(ErrorClass::kPassing, "cancelled"); }

 private:
  FakeStream& stream_;
};

// It is thread-safe, and must outlive its dialers.
class FakeCoordinator {
 public:
  // The worker's attempts to connect hang until the test calls Accept() or Refuse().
  std::unique_ptr<Dialer> NewDialer() { return std::make_unique<FakeDialer>(*this); }

  // Lets the worker's next attempt succeed, and returns the stream that it will get.
  FakeStream& Accept() {
    const MutexLock lock(mutex_);
    return streams_.emplace_back();
  }

  // Fails the worker's next attempt.
  void Refuse() {
    const MutexLock lock(mutex_);
    ++refusals_;
  }

  // Waits until the worker has begun `count` attempts in all.
  void AwaitAttempts(int count) {
    const MutexLock lock(mutex_);
    while (attempts_ < count) attempted_.Wait(mutex_);
  }

 private:
  class FakeDialer final : public Dialer {
   public:
    explicit FakeDialer(FakeCoordinator& owner) : owner_(owner) {}

    absl::StatusOr<std::unique_ptr<Channel>> Open(absl::FunctionRef<bool()> keep_trying) override {
      {
        const MutexLock lock(owner_.mutex_);
        ++owner_.attempts_;
        owner_.attempted_.NotifyAll();
      }
      for (; keep_trying(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
        const MutexLock lock(owner_.mutex_);
        if (owner_.refusals_ > 0) {
          --owner_.refusals_;
          return PassingError("nothing listens there");
        }
        if (opened_ < owner_.streams_.size())
          return std::make_unique<FakeChannel>(owner_.streams_[opened_++]);
      }
      return PassingError("it does not answer");
    }

    std::string address() const override { return "fake:7070"; }

   private:
    FakeCoordinator& owner_;
    size_t opened_ = 0;
  };

  Mutex mutex_;
  CondVar attempted_;
  std::deque<FakeStream> streams_ ABSL_GUARDED_BY(mutex_);
  int refusals_ ABSL_GUARDED_BY(mutex_) = 0;
  int attempts_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace lockstep
