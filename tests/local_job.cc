#include "tests/local_job.h"

#include <future>

#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"
#include "job/resolve.h"
#include "kernels/cpu/device.h"
#include "models/family.h"
#include "tests/local_ranks.h"
#include "worker/connect_groups.h"

namespace lockstep {
namespace {

v1::ResolvedJob WriteJob(const ScratchFolder& folder, std::string_view config_json,
                         const std::vector<std::string>& settings) {
  folder.Write("model/config.json", config_json);
  folder.Write("text", "the quick brown fox jumps over the lazy dog, and then it goes home again");
  const auto file = folder.Write("job.yaml", R"({
      model: {from: model}, data: {train: text, sequence_length: 7}, steps: 30,
      batch: {global: 6, micro: 1}, loss_scale: {initial: 256}, optimizer: {lr: 0.01}})");
  return ResolveJob(file, settings).value();
}

std::vector<float> FloatsOf(const Tensor& tensor) {
  const char* type = tensor.dtype() == DType::kF32   ? "F32"
                     : tensor.dtype() == DType::kF16 ? "F16"
                                                     : "BF16";
  std::vector<float> values(tensor.size());
  safetensors::Decode(type, BytesOf(tensor), values);
  return values;
}

}  // namespace

std::string BytesOf(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.bytes())};
}

LocalJob::LocalJob(std::string_view config_json, const std::vector<std::string>& settings,
                   const Edit& edit)
    : job_(WriteJob(folder_, config_json, settings)),
      scaler_(job_.spec().loss_scale(), job_.spec().precision()),
      last_(BeforeFirstStep(scaler_)),
      device_(cpu::NewDevice(1)),
      groups_(WorldSize(job_.spec().parallel())) {
  IgnoreWriteSignals();
  Architecture model = ArchitectureOf(job_.model());
  if (edit) edit(model);
  for (int rank = 0; rank < std::ssize(groups_); ++rank)
    trainers_.push_back(Trainer::Create(job_, model, rank, *device_).value());
  Connect();
  for (const auto& trainer : trainers_) CHECK_OK(trainer->LoadInitialWeights());
}

void LocalJob::Connect() {
  LocalRendezvous rendezvous;
  OnEveryRank(ranks(), [&](int rank) {
    trainers_[rank]->LeaveGroups();
    groups_[rank] = ConnectGroups({.job = job_}, rank, "127.0.0.1", rendezvous).value();
    CHECK_OK(trainers_[rank]->JoinGroups(groups_[rank]));
  });
}

v1::StepOrder LocalJob::NextOrder() const {
  v1::StepOrder order;
  order.set_step(last_.decision().step() + 1);
  order.set_loss_scale(last_.scaler().scale());
  order.set_audit(true);
  return order;
}

void LocalJob::Vote() {
  const v1::StepOrder order = NextOrder();
  votes_.resize(ranks());
  OnEveryRank(ranks(),
              [&](int rank) { votes_[rank] = trainers_[rank]->ComputeVote(order).value(); });
  last_ = Decide(job_.spec(), scaler_, last_, votes_);
}

void LocalJob::Apply() {
  for (const auto& trainer : trainers_) trainer->Apply(last_.decision());
}

void LocalJob::Train(int steps) {
  for (int step = 0; step < steps; ++step) {
    Vote();
    Apply();
  }
}

void LocalJob::Save(Storage& storage, const std::string& folder) {
  v1::CheckpointOrder order;
  order.set_folder(folder);
  v1::Manifest manifest;
  manifest.set_step(last_.decision().step());
  *manifest.mutable_job() = job_;
  for (const auto& trainer : trainers_) {
    const auto report = std::make_shared<std::promise<v1::ShardReport>>();
    CHECK_OK(trainer->StartCheckpoint(
        storage, order, [report](const v1::ShardReport& done) { report->set_value(done); }));
    *manifest.add_shards() = report->get_future().get().written();
  }
  CHECK_OK(WriteManifest(storage, folder, manifest));
}

void LocalJob::Load(Storage& storage, const std::string& folder, const LocalJob& other) {
  last_ = other.last_;
  for (const auto& trainer : trainers_)
    CHECK_OK(trainer->LoadCheckpoint(storage, folder, last_.decision().step()));
}

std::string LocalJob::StateOf(int rank) const {
  const ModelState& state = trainers_[rank]->state();
  std::string bytes;
  for (int unit = 0; unit < state.units(); ++unit) {
    bytes += BytesOf(state.Shard(Role::kWeights, unit));
    bytes += BytesOf(state.Shard(Role::kFrozenWeights, unit));
    for (const auto& stored : state.stored_roles()) bytes += BytesOf(state.Kept(stored.role, unit));
  }
  return bytes;
}

LocalJob::Tensors LocalJob::Gather(Role role) const {
  Tensors tensors;
  for (const auto& trainer : trainers_) {
    const ModelState& state = trainer->state();
    for (int unit = 0; unit < state.units(); ++unit) {
      const ParameterGroup& group = state.GroupOf(role, unit);
      const std::vector<float> shard = FloatsOf(state.Shard(role, unit));
      for (const auto& [parameter, box, offset] : group.PiecesIn(group.shard)) {
        std::vector<float>& whole = tensors[parameter->name];
        whole.resize(parameter->whole().size());
        for (int64_t row = 0; row < box.rows.count; ++row) {
          std::copy_n(&shard[offset - group.shard.first + row * parameter->cols], box.cols.count,
                      &whole[(box.rows.first + row) * parameter->shape.back() + box.cols.first]);
        }
      }
    }
  }
  return tensors;
}

}  // namespace lockstep
