// A rank's weights, gradients and optimizer state, in the flat buffers that the parameter table
// lays out. It holds no stream and no group, so it can outlive them.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "kernels/device.h"
#include "models/parameter_table.h"
#include "worker/state/memory_plan.h"

namespace lockstep {

DType DTypeOf(v1::Precision precision);

// What a flat buffer holds. Audits put these numbers in their digests, so they never change.
enum class Role : uint8_t {
  kWeights = 0,        // The trained parameters, in model precision.
  kGradients = 1,      // Their gradients.
  kMaster = 2,         // Their fp32 weights, which the optimizer updates.
  kFrozenWeights = 3,  // The frozen parameters, in model precision. They have no other role.
  kFirstSlot = 4,      // This and the numbers after it are the optimizer's. See SlotRole.
};

// The role of the optimizer's slot number `index`.
constexpr Role SlotRole(int index) {
  return static_cast<Role>(static_cast<int>(Role::kFirstSlot) + index);
}

// With N replicas in a ZeRO group, each unit's flat buffer is cut into N shards, and a rank updates
// only its own. What else it keeps depends on the role:
//
//   ZeRO stage   master and slots   gradients   weights
//   0            whole              whole       whole     (the one shard is the whole)
//   1            shard              whole       whole
//   2            shard              shard       whole
//   3            shard              shard       shard
//
// Kept() is the entry of this table, and IsSharded() says that it is "shard". Shard() and Whole()
// work in either case: Shard() is then a part of the whole, and Whole() a buffer to gather into.
class ModelState {
 public:
  // The parameters in some stretch of a flat buffer, and where each lies in that stretch.
  struct Contents {
    std::vector<const Parameter*> parameters;
    std::vector<op::Segment> segments;
  };

  // A role that checkpoints hold, and its name there.
  struct StoredRole {
    Role role;
    std::string name;
  };

  // Where ZeRO shards the weights or the gradients, blocks take turns with this many whole buffers:
  // one to compute with, and one to communicate. The embedding and the head each have their own.
  static constexpr int kSharedBuffers = 2;

  // `slots` names the optimizer's state: see Optimizer::Slots. The tensors of this class are valid
  // once `plan` is allocated.
  ModelState(const Architecture& model, const v1::JobSpec& spec, const Position& position,
             const std::vector<std::string>& slots, MemoryPlan& plan);

  DType dtype() const { return dtype_; }  // Model precision.
  const Position& position() const { return position_; }
  const ParameterTable& table() const { return table_; }
  int units() const { return static_cast<int>(table_.size()); }

  // The master weights, and then the optimizer's slots. All are fp32.
  const std::vector<StoredRole>& stored_roles() const { return stored_roles_; }

  // In fp32 the weights serve as the master weights.
  bool has_separate_weights() const { return dtype_ != DType::kF32; }

  bool has_frozen_weights() const;

  // The parameters of a unit that have this role.
  const ParameterGroup& GroupOf(Role role, int unit) const;

  // Whether the rank keeps only its ZeRO shard of a role from one step to the next.
  bool IsSharded(Role role) const;
  // Whether Whole() is shared buffer number `unit % kSharedBuffers`, which other blocks overwrite.
  bool UsesSharedBuffer(Role role, int unit) const;

  // The elements that the rank loads and updates.
  Tensor Shard(Role role, int unit) const;
  const Contents& InShard(Role role, int unit) const;

  // All of a unit's elements, which the layers compute with. If the role is sharded, it must be
  // weights or gradients.
  Tensor Whole(Role role, int unit) const;
  const Contents& InWhole(Role role, int unit) const;
  // The elements of Whole() that belong to the shard.
  Tensor PartOfWhole(Role role, int unit) const;

  // What lasts from step to step: the shard if the role is sharded, and else the whole.
  Tensor Kept(Role role, int unit) const;
  const Contents& InKept(Role role, int unit) const;

  // The shards from which all else can be derived: each unit's for the first stored role, and so on
  // for the others, and then for the frozen weights. Some may be empty.
  std::vector<Tensor> Essentials() const;

 private:
  struct Buffers {
    std::vector<Tensor> kept;      // For each unit.
    std::vector<Tensor> gathered;  // For each unit. Only a sharded embedding or head has one.
    std::array<Tensor, kSharedBuffers> shared;
  };
  struct GroupContents {
    Contents in_whole;
    Contents in_shard;
  };

  void PlanRole(Role role, DType dtype, Use use, MemoryPlan& plan);
  void PlanWholeBuffers(Role role, DType dtype, MemoryPlan& plan);
  const GroupContents& ContentsOf(Role role, int unit) const;

  const DType dtype_;
  const Position position_;
  const ParameterTable table_;
  std::vector<StoredRole> stored_roles_;
  std::map<Role, Buffers> buffers_;
  std::vector<GroupContents> trained_contents_;  // For each unit.
  std::vector<GroupContents> frozen_contents_;
};

}  // namespace lockstep
