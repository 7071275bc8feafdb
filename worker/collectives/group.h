// Collectives between the ranks along one axis.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "job/layout.h"
#include "kernels/device.h"

namespace lockstep {

// The system refused a transport something, such as a socket or shared memory. That is the host's
// fault, unless a peer has just died, which only the coordinator can tell.
inline constexpr char kHostFaultPayload[] = "lockstep/host-fault";

inline absl::Status HostFault(std::string_view message) {
  absl::Status status = absl::UnavailableError(message);
  status.SetPayload(kHostFaultPayload, absl::Cord());
  return status;
}

inline bool IsHostFault(const absl::Status& status) {
  return status.GetPayload(kHostFaultPayload).has_value();
}

// Every operation is queued on a stream, works in place, and reports an error by failing the
// stream, with ABORTED if a peer is lost. As under NCCL, all ranks issue their operations in one
// order, across groups, from one thread. A group is used on one stream, and outlives its work. One
// that has failed stays failed.
class Group {
 public:
  struct Transfer {
    int peer;  // An index along the axis.
    Tensor tensor;
  };

  explicit Group(Axis axis, std::shared_ptr<CollectiveProgress> progress =
                                std::make_shared<CollectiveProgress>())
      : axis_(axis), progress_(std::move(progress)) {}
  virtual ~Group() = default;

  Axis axis() const { return axis_; }

  // Each rank ends with the same bits.
  virtual void AllReduce(Stream& stream, Tensor tensor) = 0;

  // For these two the tensor is axis().size equal parts, and part axis().index is this rank's: the
  // one that gets the sum, or that is given to the others.
  virtual void ReduceScatter(Stream& stream, Tensor tensor) = 0;
  virtual void AllGather(Stream& stream, Tensor tensor) = 0;

  // All progress together. Between two ranks they match in order, size and type.
  virtual void SendReceive(Stream& stream, std::span<const Transfer> sends,
                           std::span<const Transfer> receives) = 0;

  // From any thread: ends every wait, now and later.
  virtual void Abort() = 0;

  // These two are for any thread. The first is how many exchanges this rank has begun.
  int64_t progress() const { return progress_->entered(); }
  const std::shared_ptr<CollectiveProgress>& tracker() const { return progress_; }

 protected:
  Tensor PartOf(const Tensor& tensor, int index) const {
    CHECK_EQ(tensor.size() % axis_.size, 0);
    return tensor.Elements(index * (tensor.size() / axis_.size), tensor.size() / axis_.size);
  }

 private:
  const Axis axis_;
  const std::shared_ptr<CollectiveProgress> progress_;
};

// A rank with no peers along the axis. It can be aborted too, which cuts a long step short.
class SoloGroup final : public Group {
 public:
  SoloGroup() : Group({}) {}

  void AllReduce(Stream& stream, Tensor) override { Check(stream); }
  void ReduceScatter(Stream& stream, Tensor) override { Check(stream); }
  void AllGather(Stream& stream, Tensor) override { Check(stream); }
  void SendReceive(Stream& stream, std::span<const Transfer> sends,
                   std::span<const Transfer> receives) override {
    CHECK(sends.empty() && receives.empty());
    Check(stream);
  }
  void Abort() override { aborted_ = true; }

 private:
  void Check(Stream& stream) const {
    if (aborted_) stream.Fail(absl::AbortedError("aborted"));
  }

  std::atomic<bool> aborted_ = false;
};

struct Groups {
  std::shared_ptr<Group> tensor = std::make_shared<SoloGroup>();
  std::shared_ptr<Group> data = std::make_shared<SoloGroup>();
  std::shared_ptr<Group> pipeline = std::make_shared<SoloGroup>();
  std::shared_ptr<Group> mirror =
      std::make_shared<SoloGroup>();  // The two stages with a tied tensor.
  std::shared_ptr<Group> kv =
      std::make_shared<SoloGroup>();  // The tensor-parallel ranks with one KV head.

  std::array<std::shared_ptr<Group>, 5> all() const { return {tensor, data, pipeline, mirror, kv}; }
};

// The table through which the ranks of one generation find each other.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;
  virtual void Publish(const std::string& key, const std::string& value) = 0;
  virtual absl::StatusOr<std::string> Await(const std::string& key) = 0;
  // From any thread. Once it is, Await fails at once.
  virtual bool GenerationIsOver() = 0;
};

}  // namespace lockstep
