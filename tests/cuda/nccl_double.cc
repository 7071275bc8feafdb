// A strict stand-in for NCCL, between processes on one machine, through a shared file.
//
// Nothing is buffered: a send ends only when it has been received. A process's operations run in
// the order of their calls, across communicators. So ranks that disagree on that order deadlock,
// and ranks that disagree on an operation get an error. A dead peer raises none.
//
// Its kinds of DOUBLE_FAULT:
//   nccl, silent       a collective raises a remote error, or never ends
//   stuck_launch       an operation is not accepted while an earlier one has yet to end
//   system, death      connecting raises a system error, or kills the process
#include <dlfcn.h>
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "tests/cuda/runtime_double.h"

namespace {

using lockstep::doubles::Require;
using lockstep::doubles::SettingIs;

constexpr int kMaxRanks = 4;
constexpr size_t kMaxBytes = 64 << 20;

struct Envelope {
  enum Kind : uint8_t { kAllReduce, kReduceScatter, kAllGather, kSendReceive };
  Kind kind;
  ncclDataType_t type;
  size_t count;

  bool operator==(const Envelope&) const = default;
  size_t bytes() const {
    return count * (type == ncclFloat16 || type == ncclBfloat16 ? 2
                    : type == ncclFloat64                       ? 8
                    : type == ncclUint8                         ? 1
                                                                : 4);
  }
};

struct Mailbox {
  std::atomic<bool> full;
  Envelope envelope;
  char data[kMaxBytes];
};

// The file is sparse, and starts as zeros.
struct Shared {
  std::atomic<int> gpu_plus_one[kMaxRanks];
  size_t host[kMaxRanks];              // The hash of NCCL_HOSTID. It is set before the GPU is.
  Mailbox mail[kMaxRanks][kMaxRanks];  // Indexed by sender, and then receiver.
};

struct Communicator {
  ~Communicator() { munmap(shared, sizeof(Shared)); }

  Shared* shared;
  std::string file;
  int rank, size;
  bool joined = false;
  std::atomic<bool> aborted = false;
  std::atomic<ncclResult_t> error = ncclSuccess;
  std::function<void()> unaccepted;  // Puts the last call's operation on its stream.
  int polls_left = 0;
  bool launch_is_stuck = false;
  int unfinished = 0;       // Operations that are on a stream.
  size_t first_to_add = 0;  // Unless the algorithm is fixed, each communicator has its own order.
};

struct Message {
  enum State : uint8_t { kWaiting, kPosted, kDone };
  int peer;
  Envelope envelope;
  char* data;
  State state = kWaiting;
};

// Lets tests/faults/tripwire.cc, if it is preloaded, stop the process here or spoil the message.
void PassTripwire(const char* point, Mailbox& box) {
  static const auto kPass =
      reinterpret_cast<void (*)(const char*, char*, size_t)>(dlsym(RTLD_DEFAULT, "PassTripwire"));
  if (kPass != nullptr) kPass(point, box.data, box.envelope.bytes());
}

struct Operation {
  // Sends and receives what it can without blocking, and returns whether all messages are through.
  // Messages to one peer go in order.
  bool Exchange() {
    std::set<int> blocked;
    for (Message& send : sends) {
      Mailbox& box = comm->shared->mail[comm->rank][send.peer];
      if (send.state == Message::kPosted && !box.full) send.state = Message::kDone;
      if (send.state == Message::kDone || !blocked.insert(send.peer).second ||
          send.state == Message::kPosted)
        continue;
      box.envelope = send.envelope;
      std::memcpy(box.data, send.data, send.envelope.bytes());
      PassTripwire("send", box);
      box.full = true;
      send.state = Message::kPosted;
    }
    std::set<int> silent;
    for (Message& receive : receives) {
      Mailbox& box = comm->shared->mail[receive.peer][comm->rank];
      if (receive.state == Message::kDone) continue;
      if (box.full && box.envelope != receive.envelope) comm->error = ncclInvalidUsage;
      if (silent.contains(receive.peer) || !box.full || box.envelope != receive.envelope) {
        silent.insert(receive.peer);
        continue;
      }
      PassTripwire("receive", box);
      std::memcpy(receive.data, box.data, receive.envelope.bytes());
      box.full = false;
      receive.state = Message::kDone;
    }
    return blocked.empty() && silent.empty();
  }

  std::shared_ptr<Communicator> comm;
  cudaStream_t stream = nullptr;
  std::vector<Message> sends, receives;
  std::function<void()> finish = [] {};
};

// Marks a call into NCCL for its lifetime, to check that no two calls overlap, aborts included.
struct Inside {
  Inside() { Require(count++ == 0, "only one thread is inside NCCL"); }
  ~Inside() { --count; }
  static inline std::atomic<int> count = 0;
};

std::set<Communicator*> live_communicators;
bool abort_begun = false;  // Some communicators have been aborted, and some not.
int group_depth = 0;
std::shared_ptr<Operation> grouped;
int64_t operations_issued = 0;
int64_t operations_ended = 0;

template <typename T>
void AddRounded(char* sum, const char* term, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    T& total = reinterpret_cast<T*>(sum)[i];
    total = static_cast<T>(static_cast<float>(total) +
                           static_cast<float>(reinterpret_cast<const T*>(term)[i]));
  }
}

ncclResult_t Issue(const std::shared_ptr<Operation>& operation, const char* name) {
  static const std::thread::id issuer = std::this_thread::get_id();
  Require(std::this_thread::get_id() == issuer, "one thread issues all operations");
  Communicator& comm = *operation->comm;
  Require(comm.joined && !comm.unaccepted,
          "poll a communicator until it is ready, before the next call");
  if (comm.error != ncclSuccess) return comm.error;
  const bool fails = lockstep::doubles::FaultIsDue("nccl");
  const bool silent = lockstep::doubles::FaultIsDue("silent");
  lockstep::doubles::Reserve(operation->stream, true);
  comm.polls_left = 1;
  comm.launch_is_stuck = lockstep::doubles::FaultIsDue("stuck_launch");
  comm.unaccepted = [=] {
    lockstep::doubles::Reserve(operation->stream, false);
    ++operation->comm->unfinished;
    lockstep::doubles::Enqueue(operation->stream, name, [=, turn = operations_issued++] {
      if (operations_ended != turn) return false;
      if (!operation->comm->aborted) {
        if (fails) operation->comm->error = ncclRemoteError;
        if (fails || silent || !operation->Exchange()) return false;
        operation->finish();
      }
      --operation->comm->unfinished;
      ++operations_ended;
      return true;
    });
  };
  return ncclInProgress;
}

Message NewMessage(int peer, Envelope envelope, const void* data) {
  Require(
      envelope.bytes() <= kMaxBytes && lockstep::doubles::IsDeviceMemory(data, envelope.bytes()),
      "a buffer lies within one device allocation");
  return {peer, envelope, static_cast<char*>(const_cast<void*>(data))};
}

// Each rank sends a part to every other rank: its own part for an all-gather, and the receiver's
// part for a reduction.
ncclResult_t Collective(const std::shared_ptr<Communicator>& comm, cudaStream_t stream,
                        Envelope envelope, const void* from, void* to) {
  const Inside inside;
  const size_t bytes = envelope.bytes();
  const auto part = [&](const void* whole, int rank) {
    return static_cast<const char*>(whole) +
           (envelope.kind == Envelope::kAllReduce ? 0 : rank * bytes);
  };
  const bool gather = envelope.kind == Envelope::kAllGather;
  Require(gather ? from == part(to, comm->rank) : to == part(from, comm->rank),
          "an in-place collective has this rank's part at its offset");
  const auto operation = std::make_shared<Operation>(Operation{comm, stream});
  const auto terms = std::make_shared<std::vector<std::vector<char>>>(
      comm->size, std::vector<char>(gather ? 0 : bytes));
  for (int peer = 0; peer < comm->size; ++peer) {
    operation->sends.push_back(NewMessage(peer, envelope, gather ? from : part(from, peer)));
    operation->receives.push_back(gather ? NewMessage(peer, envelope, part(to, peer))
                                         : Message{peer, envelope, (*terms)[peer].data()});
  }
  if (gather) return Issue(operation, "all-gather");
  Require(
      envelope.type == ncclFloat16 || envelope.type == ncclBfloat16 || envelope.type == ncclFloat32,
      "the double sums fp16, bf16 and fp32");
  operation->finish = [=] {  // Rounds at each hop, as a ring does.
    const auto add = envelope.type == ncclFloat16    ? AddRounded<__half>
                     : envelope.type == ncclBfloat16 ? AddRounded<__nv_bfloat16>
                                                     : AddRounded<float>;
    // Communicators with other members start their ring at other ranks.
    std::ranges::rotate(
        *terms, terms->begin() + (comm->shared->gpu_plus_one[0] + comm->first_to_add) % comm->size);
    std::memcpy(to, terms->front().data(), bytes);
    for (size_t rank = 1; rank < terms->size(); ++rank)
      add(static_cast<char*>(to), (*terms)[rank].data(), envelope.count);
  };
  return Issue(operation, envelope.kind == Envelope::kAllReduce ? "all-reduce" : "reduce-scatter");
}

Operation& Grouped(const std::shared_ptr<Communicator>& comm, cudaStream_t stream) {
  Require(group_depth > 0, "sends and receives that must progress together share a group");
  if (grouped == nullptr) grouped = std::make_shared<Operation>(Operation{comm, stream});
  Require(grouped->comm == comm && grouped->stream == stream,
          "the double's groups have one communicator and stream");
  return *grouped;
}

void Join(Communicator& comm) {
  std::set<std::pair<size_t, int>> gpus;
  for (int rank = 0; rank < comm.size; ++rank) {
    if (comm.shared->gpu_plus_one[rank] == 0) return;
    gpus.emplace(comm.shared->host[rank], comm.shared->gpu_plus_one[rank]);
  }
  comm.joined = true;
  unlink(comm.file.c_str());
  if (std::ssize(gpus) < comm.size) comm.error = ncclInvalidUsage;  // Two ranks on one GPU.
}

}  // namespace

struct ncclComm {
  std::shared_ptr<Communicator> state;  // Queued operations outlive an abort.
};

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  (std::filesystem::temp_directory_path() / "nccl-double-XXXXXX")
      .string()
      .copy(id->internal, sizeof id->internal - 1);
  const int file = mkstemp(id->internal);
  return file >= 0 && ftruncate(file, sizeof(Shared)) == 0 && close(file) == 0 ? ncclSuccess
                                                                               : ncclSystemError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const Inside inside;
  Require(config->blocking == 0, "communicators are non-blocking");
  Require(SettingIs("NCCL_LAUNCH_ORDER_IMPLICIT", "1"),
          "two communicators keep their launches in order");
  static const bool kWithoutNvls = SettingIs("NCCL_NVLS_ENABLE", "0");
  Require(SettingIs("NCCL_NVLS_ENABLE", "0") == kWithoutNvls,
          "NCCL_NVLS_ENABLE is read once in a process");
  const bool fixed_order = kWithoutNvls && SettingIs("NCCL_ALGO", "Ring");
  lockstep::doubles::Trace(fixed_order ? "ring-only" : "any-algorithm");
  if (lockstep::doubles::FaultIsDue("death")) raise(SIGKILL);
  Require(size <= kMaxRanks && rank < size, "the double has four ranks at most");
  lockstep::doubles::Trace("allocate");
  const int file = open(id.internal, O_RDWR | O_CLOEXEC);
  static std::set<std::string> used_ids;
  Require(used_ids.emplace(id.internal).second, "each communicator has a fresh id");
  if (file < 0) return ncclRemoteError;  // A peer has already given up.
  const auto comm = std::make_shared<Communicator>();
  comm->shared = static_cast<Shared*>(
      mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  close(file);
  comm->file = id.internal;
  comm->rank = rank;
  comm->size = size;
  if (!fixed_order) comm->first_to_add = std::hash<std::string>()(comm->file) % size;
  const char* host = getenv("NCCL_HOSTID");
  comm->shared->host[rank] = std::hash<std::string>()(host == nullptr ? "" : host);
  if (lockstep::doubles::FaultIsDue("system")) {
    comm->error = ncclSystemError;
  } else {
    comm->shared->gpu_plus_one[rank] = lockstep::doubles::ProcessGpu() + 1;
  }
  *handle = new ncclComm{comm};
  live_communicators.insert(comm.get());
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  const Inside inside;
  Communicator& comm = *handle->state;
  if (!comm.joined) Join(comm);
  const bool stuck = comm.launch_is_stuck && operations_ended < operations_issued;
  if (comm.unaccepted && !stuck && comm.polls_left-- == 0)
    std::exchange(comm.unaccepted, nullptr)();
  *state = comm.error;
  if (*state == ncclSuccess && (!comm.joined || comm.unaccepted)) *state = ncclInProgress;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  const Inside inside;
  Require(group_depth > 0, "communicators are aborted in a group");
  // The real call ends by selecting the calling thread's GPU, which makes a context there.
  lockstep::doubles::UseThreadsGpu();
  lockstep::doubles::Trace("abort");
  live_communicators.erase(handle->state.get());
  Require(!handle->state->unaccepted ||
              std::ranges::none_of(live_communicators, &Communicator::unfinished),
          "an abort joins a launch thread only once the kernels that may hold it up have been told "
          "to stop");
  handle->state->aborted = true;
  if (handle->state->unaccepted) std::exchange(handle->state->unaccepted, nullptr)();
  unlink(handle->state->file.c_str());
  delete handle;
  abort_begun = !live_communicators.empty();
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  const Inside inside;
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const Inside inside;
  Require(!abort_begun, "all communicators are aborted in one group");
  return --group_depth == 0 && grouped != nullptr
             ? Issue(std::exchange(grouped, nullptr), "send-receive")
             : ncclSuccess;
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  Grouped(comm->state, stream)
      .sends.push_back(NewMessage(peer, {Envelope::kSendReceive, type, count}, data));
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  Grouped(comm->state, stream)
      .receives.push_back(NewMessage(peer, {Envelope::kSendReceive, type, count}, data));
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return op == ncclSum
             ? Collective(comm->state, stream, {Envelope::kAllReduce, type, count}, from, to)
             : ncclInvalidArgument;
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return op == ncclSum
             ? Collective(comm->state, stream, {Envelope::kReduceScatter, type, count}, from, to)
             : ncclInvalidArgument;
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return Collective(comm->state, stream, {Envelope::kAllGather, type, count}, from, to);
}

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclSystemError) return "unhandled system error";
  return result == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t) { return "from the test double"; }
