#include "worker/collectives/nccl_group.h"

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <semaphore>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/log.h"
#include "base/mutex.h"
#include "base/status_macros.h"

namespace lockstep {
namespace {

constexpr std::chrono::seconds kAbortDeadline{5};

// The environment variables that SetNcclDefaults() set to fix the order of sums. One that the user
// had set is not listed, and so is never unset.
std::vector<const char*> ordering_variables;

absl::Status Check(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
  const std::string message =
      absl::StrCat("NCCL: ", ncclGetErrorString(result), ": ", ncclGetLastError(nullptr));
  if (result == ncclSystemError) {
    absl::Status refused =
        HostError(message,
                  ". Check that NCCL_SOCKET_IFNAME names an interface that reaches the other "
                  "hosts, that /dev/shm has 1 GiB free, and that `ulimit -l` is unlimited. "
                  "NCCL_DEBUG=INFO shows the call that failed.");
    refused.SetPayload(kRefusedByTheSystem, absl::Cord());
    return refused;
  }
  return result == ncclRemoteError ? absl::AbortedError(message) : absl::InternalError(message);
}

ncclDataType_t TypeOf(const Tensor& tensor) {
  // The order is that of DType.
  constexpr ncclDataType_t kTypes[] = {ncclFloat32, ncclFloat16, ncclBfloat16,
                                       ncclFloat64, ncclInt32,   ncclUint8};
  return kTypes[static_cast<int>(tensor.dtype())];
}

// Ends the process unless it is destroyed within kAbortDeadline, since ncclCommAbort can hang.
class Watchdog {
 public:
  ~Watchdog() { done_.release(); }

 private:
  std::binary_semaphore done_{0};
  std::jthread thread_{[this] {
    if (done_.try_acquire_for(kAbortDeadline)) return;
    Log("NCCL did not abort in time");
    std::_Exit(kExitFailure);
  }};
};

// NCCL forbids aborting a communicator during a call on it, so a lock keeps the two apart. Every
// communicator is non-blocking: no call waits for a peer, and so Abort() soon gets that lock.
class Communicators final : public Nccl,
                            public cuda::Peers,
                            public std::enable_shared_from_this<Communicators> {
 public:
  Communicators(int gpu, absl::Duration timeout) : gpu_(gpu), timeout_(timeout) {}
  // It aborts the communicators, since ncclCommDestroy would wait for peers that may be dead.
  ~Communicators() override { Abort(); }

  absl::StatusOr<std::unique_ptr<Group>> Connect(const std::string& name, Axis axis,
                                                 Rendezvous& rendezvous) override;

  // Runs `call` under the lock, and waits until NCCL has accepted it. Until then, nothing else may
  // be given to NCCL or put on the stream. `handle` is read after the call, which may be what sets
  // it.
  //
  // Abort() ends the wait. While a group connects, nobody has it to abort yet, so Connect() passes
  // a `rendezvous`, and the end of the generation ends the wait too.
  absl::Status Call(const ncclComm_t& handle, absl::FunctionRef<ncclResult_t()> call,
                    Rendezvous* rendezvous = nullptr) {
    {
      const MutexLock lock(mutex_);
      RETURN_IF_ERROR(CheckNotAborted());
      const ncclResult_t result = call();
      last_called_ = handle;
      RETURN_IF_ERROR(Check(result));
    }
    const absl::Time deadline = absl::Now() + timeout_;
    while (absl::Now() < deadline) {
      ASSIGN_OR_RETURN(const ncclResult_t state, State());
      if (state == ncclSuccess) return absl::OkStatus();
      if (rendezvous != nullptr && rendezvous->GenerationIsOver())
        return absl::AbortedError("NCCL: aborted");
      rendezvous != nullptr ? absl::SleepFor(absl::Milliseconds(1)) : std::this_thread::yield();
    }
    return absl::AbortedError(
        absl::StrCat("NCCL: a peer did not connect in ", absl::FormatDuration(timeout_)));
  }

  absl::Status Poll() override { return State().status(); }

  void Abort() override {
    aborted_ = true;
    const Watchdog watchdog;
    const MutexLock lock(mutex_);
    if (handles_.empty()) return;
    for (const auto& tracker : trackers_) tracker->Freeze();
    // NCCL ends by selecting the calling thread's GPU again, which makes a context on it. In a
    // thread that has selected none, that is GPU 0.
    cudaSetDevice(gpu_);
    // An abort tells one communicator's kernels to stop, and then joins its launch thread, which
    // may be stuck behind another's kernel. Only the one called last can have such a thread,
    // so it is aborted last.
    std::ranges::stable_partition(
        handles_, [last = last_called_](ncclComm_t handle) { return handle != last; });
    ncclGroupStart();
    for (ncclComm_t handle : std::exchange(handles_, {})) ncclCommAbort(handle);
    ncclGroupEnd();
  }

 private:
  absl::Status CheckNotAborted() const {
    return aborted_ ? absl::AbortedError("NCCL: aborted") : absl::OkStatus();
  }

  absl::StatusOr<ncclUniqueId> NewUniqueId() ABSL_LOCKS_EXCLUDED(mutex_) {
    const MutexLock lock(mutex_);
    RETURN_IF_ERROR(CheckNotAborted());
    ncclUniqueId id = {};
    RETURN_IF_ERROR(Check(ncclGetUniqueId(&id)));
    return id;
  }

  // Returns ncclSuccess if all communicators are idle, ncclInProgress if one is still busy with a
  // call, and an error if one has failed.
  absl::StatusOr<ncclResult_t> State() ABSL_LOCKS_EXCLUDED(mutex_) {
    const MutexLock lock(mutex_);
    RETURN_IF_ERROR(CheckNotAborted());
    for (ncclComm_t handle : handles_) {
      ncclResult_t state = ncclSuccess;
      if (const ncclResult_t result = ncclCommGetAsyncError(handle, &state); result != ncclSuccess)
        state = result;
      RETURN_IF_ERROR(Check(state));
      if (state != ncclSuccess) return state;
    }
    return ncclSuccess;
  }

  const int gpu_;
  const absl::Duration timeout_;
  std::atomic<bool> aborted_ = false;  // Set before Abort() has the lock, so that callers back off.

  Mutex mutex_;
  std::vector<ncclComm_t> handles_ ABSL_GUARDED_BY(mutex_);
  ncclComm_t last_called_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::vector<std::shared_ptr<CollectiveProgress>> trackers_ ABSL_GUARDED_BY(mutex_);
};

class NcclGroup final : public Group {
 public:
  NcclGroup(Axis axis, std::shared_ptr<Communicators> all, ncclComm_t handle)
      : Group(axis), all_(std::move(all)), handle_(handle) {}

  void AllReduce(Stream& stream, Tensor tensor) override {
    Issue(stream, [&](cudaStream_t on) {
      return ncclAllReduce(tensor.data(), tensor.data(), tensor.size(), TypeOf(tensor), ncclSum,
                           handle_, on);
    });
  }

  void ReduceScatter(Stream& stream, Tensor tensor) override {
    const Tensor own = PartOf(tensor, axis().index);
    Issue(stream, [&](cudaStream_t on) {
      return ncclReduceScatter(tensor.data(), own.data(), own.size(), TypeOf(own), ncclSum, handle_,
                               on);
    });
  }

  void AllGather(Stream& stream, Tensor tensor) override {
    const Tensor own = PartOf(tensor, axis().index);
    Issue(stream, [&](cudaStream_t on) {
      return ncclAllGather(own.data(), tensor.data(), own.size(), TypeOf(own), handle_, on);
    });
  }

  // The results of the sends and receives go unchecked, since ncclGroupEnd reports their errors.
  void SendReceive(Stream& stream, std::span<const Transfer> sends,
                   std::span<const Transfer> receives) override {
    Issue(stream, [&](cudaStream_t on) {
      ncclGroupStart();
      for (const auto& [peer, tensor] : sends)
        ncclSend(tensor.data(), tensor.size(), TypeOf(tensor), peer, handle_, on);
      for (const auto& [peer, tensor] : receives)
        ncclRecv(tensor.data(), tensor.size(), TypeOf(tensor), peer, handle_, on);
      return ncclGroupEnd();
    });
  }

  void Abort() override { all_->Abort(); }

 private:
  void Issue(Stream& stream, absl::FunctionRef<ncclResult_t(cudaStream_t)> call) {
    if (!stream.status().ok()) return;
    cuda::QueueCollective(stream, tracker(), [&] {
      return all_->Call(handle_, [&] { return call(cuda::NativeStream(stream)); });
    });
    if (!stream.status().ok()) Abort();
  }

  const std::shared_ptr<Communicators> all_;
  ncclComm_t handle_;
};

// NCCL's unique id names a listening socket in the process that made it. So the group's first
// member makes a fresh one each time, and the others look it up.
absl::StatusOr<std::unique_ptr<Group>> Communicators::Connect(const std::string& name, Axis axis,
                                                              Rendezvous& rendezvous) {
  const std::string key = name + "/nccl-id";
  ncclUniqueId id = {};
  if (axis.index == 0) {
    ASSIGN_OR_RETURN(id, NewUniqueId());
    rendezvous.Publish(key, std::string(id.internal, sizeof id.internal));
  } else {
    ASSIGN_OR_RETURN(const std::string bytes, rendezvous.Await(key));
    bytes.copy(id.internal, sizeof id.internal);
  }
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t handle = nullptr;
  RETURN_IF_ERROR(Call(
      handle,
      [&] {
        mutex_.AssertHeld();
        const ncclResult_t result =
            ncclCommInitRankConfig(&handle, axis.size, id, axis.index, &config);
        if (handle != nullptr) handles_.push_back(handle);
        return result;
      },
      &rendezvous));
  auto group = std::make_unique<NcclGroup>(axis, shared_from_this(), handle);
  const MutexLock lock(mutex_);
  trackers_.push_back(group->tracker());
  return group;
}

}  // namespace

int NcclVersion() {
  int version = 0;
  ncclGetVersion(&version);
  return version;
}

void SetNcclDefaults() {
  for (const auto& [name, value] : {std::pair("NCCL_ALGO", "Ring"), {"NCCL_NVLS_ENABLE", "0"}}) {
    if (std::getenv(name) != nullptr) continue;
    setenv(name, value, /*replace=*/0);
    ordering_variables.push_back(name);
  }
  // Two communicators work on two streams at once, which can deadlock if launches change order.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0);
}

void ChooseNcclAlgorithms(bool deterministic) {
  static const bool kChosen = deterministic;
  if (deterministic != kChosen && !ordering_variables.empty()) {
    Log("deterministic has changed, which NCCL follows only in a new process. Start this worker "
        "again");
    std::_Exit(kExitFailure);
  }
  if (deterministic) return;
  // Other threads exist by now. Unlike setenv, unsetenv frees nothing that they may be reading.
  for (const char* name : ordering_variables) unsetenv(name);
}

std::shared_ptr<Nccl> Nccl::Start(cuda::Gpu& gpu, absl::Duration timeout) {
  auto communicators = std::make_shared<Communicators>(gpu.card().index, timeout);
  gpu.SetPeers(communicators);
  return communicators;
}

}  // namespace lockstep
