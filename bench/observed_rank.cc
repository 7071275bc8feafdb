#include "bench/observed_rank.h"

#include <cstdlib>

#include "absl/time/clock.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "models/family.h"

namespace lockstep {
namespace {

// In the order of Op's alternatives.
constexpr std::string_view kOpNames[] = {"Linear",
                                         "LinearBackward",
                                         "GeluBackward",
                                         "SwiGlu",
                                         "SwiGluBackward",
                                         "Rotate",
                                         "ResidualNorm",
                                         "NormBackward",
                                         "Embedding",
                                         "EmbeddingBackward",
                                         "Attention",
                                         "AttentionBackward",
                                         "LogitStatistics",
                                         "CrossEntropy",
                                         "Scan",
                                         "Update",
                                         "Cast",
                                         "Add",
                                         "Fill",
                                         "Copy",
                                         "LinearGeluBackward",
                                         "HeadNorm",
                                         "HeadNormBackward",
                                         "Measure",
                                         "MatMul",
                                         "Gelu",
                                         "Scale"};
static_assert(std::size(kOpNames) == std::variant_size_v<Op>);

class ObservedStream final : public Stream {
 public:
  ObservedStream(std::unique_ptr<Stream> stream, const ObservedRank::Observer& observer)
      : stream_(std::move(stream)), observer_(observer) {}

  void Run(const Op& op) override {
    const auto run = [&] {
      stream_->Run(op);
      Fail(stream_->Wait(absl::Now() + absl::Minutes(5)));
    };
    observer_ ? observer_(kOpNames[op.index()], run) : run();
  }
  void Record(StreamEvent& event) override { stream_->Record(event); }
  void WaitFor(const StreamEvent& event) override { stream_->WaitFor(event); }
  absl::Status Wait(absl::Time) override { return status(); }

 private:
  const std::unique_ptr<Stream> stream_;
  const ObservedRank::Observer& observer_;
};

class ObservedDevice final : public Device {
 public:
  ObservedDevice(Device& device, const ObservedRank::Observer& observer)
      : device_(device), observer_(observer) {}

  std::string Description() const override { return device_.Description(); }
  int64_t MemoryBytes() const override { return device_.MemoryBytes(); }
  bool IsHost() const override { return device_.IsHost(); }
  int64_t WorkspaceBytes(const Workload& workload) const override {
    return device_.WorkspaceBytes(workload);
  }
  absl::StatusOr<std::unique_ptr<Stream>> NewSideStream() override {
    return device_.NewSideStream();
  }
  absl::StatusOr<std::unique_ptr<StreamEvent>> NewEvent() override { return device_.NewEvent(); }

  // Pageable memory is for checkpoints. None is written here, so its pages are left untouched.
  absl::StatusOr<Buffer> Allocate(int64_t bytes, Memory memory) override {
    if (memory != Memory::kPageable) return device_.Allocate(bytes, memory);
    return Buffer(std::malloc(bytes), std::free);
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream(Tensor workspace) override {
    ASSIGN_OR_RETURN(std::unique_ptr<Stream> stream, device_.NewStream(workspace));
    return std::make_unique<ObservedStream>(std::move(stream), observer_);
  }

 private:
  Device& device_;
  const ObservedRank::Observer& observer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ObservedRank>> ObservedRank::Create(const v1::ResolvedJob& job,
                                                                   Device& device) {
  if (WorldSize(job.spec().parallel()) > 1)
    return BadInput("this is for one worker. Leave `parallel` out of the job.");
  auto rank = std::make_unique<ObservedRank>();
  rank->device_ = std::make_unique<ObservedDevice>(device, rank->observer_);
  ASSIGN_OR_RETURN(rank->trainer_,
                   Trainer::Create(job, ArchitectureOf(job.model()), 0, *rank->device_));
  RETURN_IF_ERROR(rank->trainer_->JoinGroups(Groups()));
  return rank;
}

absl::Status ObservedRank::Step(Observer observer) {
  observer_ = std::move(observer);
  v1::StepOrder order;
  order.set_step(++steps_);
  order.set_loss_scale(1);
  const absl::Status voted = trainer_->ComputeVote(order).status();
  v1::Decision decision;
  decision.set_apply(true);
  decision.set_loss_scale(1);
  decision.set_clip_coefficient(1);
  decision.set_learning_rate(1e-5);
  decision.set_adam_count(steps_);
  decision.set_epsilon(1e-8);
  trainer_->Apply(decision);
  observer_ = nullptr;
  return voted;
}

double ModelFlops(const v1::ResolvedJob& job) {
  const v1::ModelConfig& model = job.model();
  double weights = static_cast<double>(model.vocabulary()) * model.width();
  for (const UnitLayout& unit : MakeParameterTable(model, Position())) {
    for (const Parameter& parameter : unit.trained.parameters) {
      if (unit.kind == UnitLayout::kBlock && parameter.shape.size() == 2)
        weights += parameter.size();
    }
  }
  const double length = job.spec().data().sequence_length();
  const double attention = 12.0 * model.layers() * model.heads() * model.head_width() * length;
  return job.spec().batch().global() * length * (6 * weights + attention);
}

}  // namespace lockstep
