#include "worker/state/model_state.h"

#include <algorithm>

#include "checkpoint/manifest.h"

namespace lockstep {
namespace {

ModelState::Contents ContentsIn(const ParameterGroup& group, Range elements) {
  ModelState::Contents contents;
  for (const Parameter& parameter : group.parameters) {
    const Range held = Overlap(elements, {parameter.offset, parameter.size()});
    if (held.count == 0) continue;
    contents.parameters.push_back(&parameter);
    contents.segments.push_back({held.first - elements.first, held.count, parameter.decay()});
  }
  return contents;
}

bool LayersComputeWith(Role role) {
  return role == Role::kWeights || role == Role::kFrozenWeights || role == Role::kGradients;
}

}  // namespace

DType DTypeOf(v1::Precision precision) {
  if (precision == v1::PRECISION_FP16) return DType::kF16;
  return precision == v1::PRECISION_BF16 ? DType::kBF16 : DType::kF32;
}

ModelState::ModelState(const Architecture& model, const v1::JobSpec& spec, const Position& position,
                       const std::vector<std::string>& slots, MemoryPlan& plan)
    : dtype_(DTypeOf(spec.precision())),
      position_(position),
      table_(MakeParameterTable(model, position)) {
  const DType gradients = spec.gradient_dtype() == v1::GRADIENT_DTYPE_MODEL ? dtype_ : DType::kF32;
  PlanRole(Role::kWeights, dtype_, Use::kWeights, plan);
  PlanRole(Role::kFrozenWeights, dtype_, Use::kWeights, plan);
  PlanRole(Role::kGradients, gradients, Use::kGradients, plan);
  if (has_separate_weights()) PlanRole(Role::kMaster, DType::kF32, Use::kMaster, plan);
  stored_roles_.push_back({Role::kMaster, std::string(kMasterRole)});
  for (int index = 0; index < std::ssize(slots); ++index) {
    PlanRole(SlotRole(index), DType::kF32, Use::kOptimizer, plan);
    stored_roles_.push_back({SlotRole(index), slots[index]});
  }

  const auto contents = [](const ParameterGroup& group) {
    return GroupContents{ContentsIn(group, {0, group.size}), ContentsIn(group, group.shard)};
  };
  for (const UnitLayout& unit : table_) {
    trained_contents_.push_back(contents(unit.trained));
    frozen_contents_.push_back(contents(unit.frozen));
  }
}

void ModelState::PlanRole(Role role, DType dtype, Use use, MemoryPlan& plan) {
  std::vector<Tensor>& kept = buffers_[role].kept;
  kept.resize(units());
  for (int unit = 0; unit < units(); ++unit) {
    const ParameterGroup& group = GroupOf(role, unit);
    plan.Add(kept[unit], dtype, 1, IsSharded(role) ? group.shard.count : group.size, use);
  }
  if (IsSharded(role) && LayersComputeWith(role)) PlanWholeBuffers(role, dtype, plan);
}

// Blocks may differ in size, so a shared buffer has room for the largest that uses it.
void ModelState::PlanWholeBuffers(Role role, DType dtype, MemoryPlan& plan) {
  Buffers& buffers = buffers_[role];
  buffers.gathered.resize(units());
  std::array<int64_t, kSharedBuffers> largest = {};
  for (int unit = 0; unit < units(); ++unit) {
    const int64_t size = GroupOf(role, unit).size;
    if (UsesSharedBuffer(role, unit)) {
      largest[unit % kSharedBuffers] = std::max(largest[unit % kSharedBuffers], size);
    } else {
      plan.Add(buffers.gathered[unit], dtype, 1, size);
    }
  }
  for (int i = 0; i < kSharedBuffers; ++i) plan.Add(buffers.shared[i], dtype, 1, largest[i]);
}

bool ModelState::has_frozen_weights() const {
  return std::ranges::any_of(table_, [](const UnitLayout& unit) { return unit.frozen.size > 0; });
}

const ParameterGroup& ModelState::GroupOf(Role role, int unit) const {
  return role == Role::kFrozenWeights ? table_[unit].frozen : table_[unit].trained;
}

// ZeRO-1 shards the optimizer's state, ZeRO-2 also the gradients, and ZeRO-3 also the weights.
bool ModelState::IsSharded(Role role) const {
  if (role == Role::kWeights || role == Role::kFrozenWeights) return position_.zero >= 3;
  if (role == Role::kGradients) return position_.zero >= 2;
  return position_.zero >= 1;
}

bool ModelState::UsesSharedBuffer(Role role, int unit) const {
  return IsSharded(role) && table_[unit].kind == UnitLayout::kBlock;
}

Tensor ModelState::Kept(Role role, int unit) const {
  if (role == Role::kMaster && !has_separate_weights()) return Shard(Role::kWeights, unit);
  return buffers_.at(role).kept[unit];
}

Tensor ModelState::Shard(Role role, int unit) const {
  return IsSharded(role) ? Kept(role, unit) : PartOfWhole(role, unit);
}

Tensor ModelState::Whole(Role role, int unit) const {
  if (!IsSharded(role)) return Kept(role, unit);
  CHECK(LayersComputeWith(role));
  const Buffers& buffers = buffers_.at(role);
  if (!UsesSharedBuffer(role, unit)) return buffers.gathered[unit];
  return buffers.shared[unit % kSharedBuffers].Elements(0, GroupOf(role, unit).size);
}

Tensor ModelState::PartOfWhole(Role role, int unit) const {
  const Range shard = GroupOf(role, unit).shard;
  return Whole(role, unit).Elements(shard.first, shard.count);
}

const ModelState::GroupContents& ModelState::ContentsOf(Role role, int unit) const {
  return role == Role::kFrozenWeights ? frozen_contents_[unit] : trained_contents_[unit];
}

const ModelState::Contents& ModelState::InShard(Role role, int unit) const {
  return ContentsOf(role, unit).in_shard;
}

const ModelState::Contents& ModelState::InWhole(Role role, int unit) const {
  return ContentsOf(role, unit).in_whole;
}

const ModelState::Contents& ModelState::InKept(Role role, int unit) const {
  return IsSharded(role) ? InShard(role, unit) : InWhole(role, unit);
}

std::vector<Tensor> ModelState::Essentials() const {
  std::vector<Tensor> shards;
  const auto add = [&](Role role) {
    for (int unit = 0; unit < units(); ++unit) shards.push_back(Shard(role, unit));
  };
  for (const StoredRole& stored : stored_roles_) add(stored.role);
  add(Role::kFrozenWeights);
  return shards;
}

}  // namespace lockstep
