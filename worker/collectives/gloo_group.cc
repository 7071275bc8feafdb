#include "worker/collectives/gloo_group.h"

#include <sched.h>

#include <algorithm>
#include <future>
#include <stdexcept>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/error.h"
#include "base/mutex.h"
#include "gloo/rendezvous/context.h"
#include "gloo/rendezvous/store.h"
#include "gloo/transport/tcp/device.h"
#include "gloo/transport/unbound_buffer.h"
#include "kernels/cpu/sum.h"

namespace lockstep {
namespace {

// A reduction receives at most this much from all peers at once, which bounds its memory and keeps
// the terms in cache.
constexpr int64_t kInboxBytes = 4 << 20;
// Up to this size, an all-reduce sends the whole tensor to each peer. That takes one exchange,
// where a reduce-scatter and an all-gather take two.
constexpr int64_t kSmallBytes = 16 << 10;
constexpr absl::Duration kConnectTimeout = absl::Seconds(60);

// Gloo matches a send with a receive by their slot. Nothing is ever sent on the silent one.
constexpr uint64_t kDataSlot = 0;
constexpr uint64_t kSilentSlot = 1;

// Presents a Rendezvous as Gloo's key-value store. Gloo expects failures as exceptions.
class Store final : public gloo::rendezvous::Store {
 public:
  Store(Rendezvous& rendezvous, const std::string& name)
      : rendezvous_(&rendezvous), prefix_(name + "/") {}

  void set(const std::string& key, const std::vector<char>& data) override {
    const MutexLock lock(mutex_);
    Attached().Publish(prefix_ + key, {data.begin(), data.end()});
  }
  std::vector<char> get(const std::string& key) override {
    const MutexLock lock(mutex_);
    const absl::StatusOr<std::string> value = Attached().Await(prefix_ + key);
    if (!value.ok()) throw std::runtime_error(std::string(value.status().message()));
    return {value->begin(), value->end()};
  }
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }

  // Makes every later call fail, so that the store may outlive the rendezvous.
  void Detach() {
    const MutexLock lock(mutex_);
    rendezvous_ = nullptr;
  }

 private:
  Rendezvous& Attached() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (rendezvous_ == nullptr) throw std::runtime_error("aborted");
    return *rendezvous_;
  }

  Mutex mutex_;
  Rendezvous* rendezvous_ ABSL_GUARDED_BY(mutex_);
  const std::string prefix_;
};

// This group uses Gloo's sends and receives, and not its ring algorithms, which round 16-bit sums
// at each hop, and wait on buffers that no other thread can reach to abort.
class GlooGroup final : public Group {
 public:
  GlooGroup(const GlooOptions& options, std::unique_ptr<gloo::Context> context)
      : Group(options.axis),
        name_(options.name),
        timeout_(absl::ToChronoMilliseconds(options.timeout)),
        context_(std::move(context)),
        inbox_(kInboxBytes / sizeof(float)) {}

  void AllReduce(Stream& queue, Tensor tensor) override {
    queue.RunOnHost([this, tensor](Stream& stream) {
      if (axis().size == 2 || tensor.bytes() <= kSmallBytes)
        return Reduce(stream, [&](int) { return tensor; });
      const auto share = [&](int index) {
        const Range range = ShareOf(tensor.size(), {index, axis().size});
        return tensor.Elements(range.first, range.count);
      };
      Reduce(stream, share);
      Gather(stream, share);
    });
  }

  void ReduceScatter(Stream& queue, Tensor tensor) override {
    queue.RunOnHost([this, tensor](Stream& stream) {
      Reduce(stream, [&](int index) { return PartOf(tensor, index); });
    });
  }

  void AllGather(Stream& queue, Tensor tensor) override {
    queue.RunOnHost([this, tensor](Stream& stream) {
      Gather(stream, [&](int index) { return PartOf(tensor, index); });
    });
  }

  void SendReceive(Stream& queue, std::span<const Transfer> sends,
                   std::span<const Transfer> receives) override {
    queue.RunOnHost([this, out = std::vector(sends.begin(), sends.end()),
                     in = std::vector(receives.begin(), receives.end())](Stream& stream) {
      Exchange(stream, out, in);
    });
  }

  void Abort() override {
    const MutexLock lock(mutex_);
    aborted_ = true;
    for (const auto& buffer : live_) {
      buffer->abortWaitRecv();
      buffer->abortWaitSend();
    }
  }

 private:
  // Maps the index of a rank to its part of a tensor.
  using Parts = absl::FunctionRef<Tensor(int index)>;

  // Waits for the stream, and then carries out the transfers. A failure goes to the stream.
  void Exchange(Stream& stream, std::span<const Transfer> sends,
                std::span<const Transfer> receives) {
    if (!stream.Wait(absl::Now() + absl::FromChrono(timeout_)).ok()) return;
    tracker()->Enter();
    const auto begun = std::chrono::steady_clock::now();
    try {
      const size_t receiving = Post(sends, receives);
      for (size_t i = 0; gloo::transport::UnboundBuffer* buffer = LiveBuffer(i); ++i) {
        const bool done = i < receiving ? buffer->waitRecv(timeout_) : buffer->waitSend(timeout_);
        if (!done) throw std::runtime_error("aborted");
      }
      tracker()->Leave();
    } catch (const std::exception& error) {
      Abort();
      CloseEveryPair();
      stream.Fail(
          absl::AbortedError(absl::StrCat("lost a peer in group ", name_, ": ", error.what())));
    }
    stream.CountBlocked(begun);
    const MutexLock lock(mutex_);
    live_.clear();
  }

  // Returns null past the end. The buffer may be used without the lock, which a wait must not hold,
  // since only Exchange() frees it.
  gloo::transport::UnboundBuffer* LiveBuffer(size_t index) {
    const MutexLock lock(mutex_);
    return index < live_.size() ? live_[index].get() : nullptr;
  }

  // Gives each rank the sum of all ranks' copies of its part. No part may be longer than the first.
  void Reduce(Stream& stream, Parts part) {
    const DType dtype = part(0).dtype();
    const Tensor inbox(inbox_.data(), dtype, 1, kInboxBytes / SizeOf(dtype));
    const int64_t stride = inbox.size() / axis().size;
    for (int64_t first = 0; first < part(0).size() && stream.status().ok(); first += stride) {
      const auto piece = [&](int index) {
        const int64_t size = part(index).size();
        return part(index).Elements(std::min(first, size),
                                    std::clamp<int64_t>(size - first, 0, stride));
      };
      const Tensor own = piece(axis().index);
      terms_.clear();
      for (int index = 0; index < axis().size; ++index) {
        terms_.push_back(index == axis().index ? own : inbox.Elements(index * stride, own.size()));
      }
      ExchangeWithAll(stream, piece, [&](int peer) { return terms_[peer]; });
      if (stream.status().ok()) cpu::SumInOrder(terms_, own);
    }
  }

  void Gather(Stream& stream, Parts part) {
    ExchangeWithAll(stream, [&](int) { return part(axis().index); }, part);
  }

  void ExchangeWithAll(Stream& stream, Parts to_send, Parts to_receive) {
    sends_.clear();
    receives_.clear();
    // Each rank starts with its neighbour, so that not all send to rank 0 first.
    for (int distance = 1; distance < axis().size; ++distance) {
      const int peer = (axis().index + distance) % axis().size;
      sends_.push_back({peer, to_send(peer)});
      receives_.push_back({peer, to_receive(peer)});
    }
    Exchange(stream, sends_, receives_);
  }

  // Starts the transfers, and returns how many of `live_`, from the front, are receives.
  size_t Post(std::span<const Transfer> sends, std::span<const Transfer> receives) {
    const MutexLock lock(mutex_);
    if (aborted_) throw std::runtime_error("aborted");
    for (const auto& [peer, tensor] : receives) {
      if (tensor.size() > 0) NewLiveBuffer(tensor).recv(peer, kDataSlot);
    }
    const size_t receiving = live_.size();
    for (const auto& [peer, tensor] : sends) {
      if (tensor.size() > 0) NewLiveBuffer(tensor).send(peer, kDataSlot);
    }
    return receiving;
  }

  gloo::transport::UnboundBuffer& NewLiveBuffer(const Tensor& tensor)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return *live_.emplace_back(context_->createUnboundBuffer(tensor.data(), tensor.bytes()));
  }

  // A receive that times out is the one way to make Gloo drop all pending transfers. It also
  // closes the sockets, which tells the peers.
  void CloseEveryPair() {
    for (int peer = 0; peer < axis().size; ++peer) {
      if (peer == axis().index) continue;
      try {
        const auto buffer = context_->createUnboundBuffer(inbox_.data(), 1);
        buffer->recv(peer, kSilentSlot);
        buffer->waitRecv(std::chrono::milliseconds(1));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the failure is the aim.
      }
    }
  }

  const std::string name_;
  const std::chrono::milliseconds timeout_;
  const std::unique_ptr<gloo::Context> context_;

  // These four are scratch space for the stream's thread, kept to spare each operation an
  // allocation.
  std::vector<float> inbox_;
  std::vector<Tensor> terms_;
  std::vector<Transfer> sends_;
  std::vector<Transfer> receives_;

  Mutex mutex_;
  bool aborted_ ABSL_GUARDED_BY(mutex_) = false;
  // The transfers that are under way, for Abort() to wake.
  std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>> live_ ABSL_GUARDED_BY(mutex_);
};

// Gloo's socket thread inherits the scheduling policy of its creator, so a short-lived thread with
// SCHED_BATCH creates it. Under the default policy, it
// preempts the caller that holds its lock, and then spins on that lock for a whole time slice.
std::shared_ptr<gloo::transport::Device> NewTransport(const std::string& address) {
  return std::async(std::launch::async,
                    [&] {
                      const sched_param no_priority = {};
                      sched_setscheduler(0, SCHED_BATCH, &no_priority);
                      gloo::transport::tcp::attr attributes;
                      attributes.hostname = address;
                      return gloo::transport::tcp::CreateDevice(attributes);
                    })
      .get();
}

// Nothing wakes Gloo's wait for a peer that has published its address and will now never connect.
// So another thread waits, and is left to its timeout if the generation ends first.
std::unique_ptr<gloo::Context> ConnectMesh(const GlooOptions& options,
                                           std::shared_ptr<gloo::transport::Device> transport,
                                           Rendezvous& rendezvous) {
  const auto store = std::make_shared<Store>(rendezvous, options.name);
  std::packaged_task connect([options, store, transport = std::move(transport)]() mutable {
    auto context =
        std::make_unique<gloo::rendezvous::Context>(options.axis.index, options.axis.size);
    context->setTimeout(absl::ToChronoMilliseconds(std::min(options.timeout, kConnectTimeout)));
    context->connectFullMesh(*store, transport);
    return context;
  });
  auto connected = connect.get_future();
  std::thread(std::move(connect)).detach();
  while (connected.wait_for(std::chrono::milliseconds(10)) != std::future_status::ready) {
    if (!rendezvous.GenerationIsOver()) continue;
    store->Detach();
    throw std::runtime_error("aborted");
  }
  return connected.get();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Group>> ConnectGlooGroup(const GlooOptions& options,
                                                        Rendezvous& rendezvous) {
  std::shared_ptr<gloo::transport::Device> transport;
  try {
    transport = NewTransport(options.address);
  } catch (const std::exception&) {
    return HostError("cannot listen for peers on ", options.address,
                     ". Give --address an address of this host.");
  }
  try {
    return std::make_unique<GlooGroup>(options,
                                       ConnectMesh(options, std::move(transport), rendezvous));
  } catch (const std::exception& error) {
    return absl::AbortedError(
        absl::StrCat("cannot connect group ", options.name, ": ", error.what()));
  }
}

}  // namespace lockstep
