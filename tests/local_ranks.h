// Several ranks as threads of one test, joined by real sockets on loopback.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "base/signals.h"
#include "base/testing.h"
#include "worker/collectives/gloo_group.h"

namespace lockstep {

class LocalRendezvous final : public Rendezvous {
 public:
  void Publish(const std::string& key, const std::string& value) override {
    const std::scoped_lock lock(mutex_);
    entries_[key] = value;
    changed_.notify_all();
  }

  absl::StatusOr<std::string> Await(const std::string& key) override {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return entries_.contains(key); });
    return entries_[key];
  }

  bool GenerationIsOver() override { return false; }

  std::shared_ptr<Group> Connect(const std::string& name, Axis axis,
                                 absl::Duration timeout = absl::Minutes(1)) {
    IgnoreWriteSignals();
    return ConnectGlooGroup({name, axis, "127.0.0.1", timeout}, *this).value();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::string> entries_;
};

inline void OnEveryRank(int ranks, const std::function<void(int rank)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(body, rank);
}

}  // namespace lockstep
