// A rank's weights, gradients, master weights and moments, laid out as the parameter table says.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/device.h"
#include "models/parameters.h"
#include "worker/state/memory_plan.h"

namespace lockstep {

DType DTypeOf(v1::Precision precision);

enum class Role : uint8_t { kWeights, kGradients, kMaster, kFirstMoment, kSecondMoment };

class ModelState {
 public:
  // One unit's parameters in one role, by their index in the table.
  class View {
   public:
    View(const ModelState& state, Role role, int unit) : state_(state), role_(role), unit_(unit) {}
    // Absent if the unit has no such parameter.
    Tensor operator[](int index) const {
      return index < std::ssize(state_.table_[unit_].parameters)
                 ? state_.Matrix(role_, {unit_, index})
                 : Tensor();
    }
    // Parameters that are joined, as one matrix or one vector.
    Tensor Joined(int first, int count) const;

   private:
    const ModelState& state_;
    Role role_;
    int unit_;
  };

  // The parameters that have storage in some stretch of a unit's flat buffers, and where in it.
  struct Contents {
    std::vector<const Parameter*> parameters;
    std::vector<op::Segment> segments;
  };

  // Where a role is sharded, blocks take turns with this many whole buffers: one to compute with,
  // and one to communicate. The embedding and the head each have their own.
  static constexpr int kSlots = 2;

  ModelState(const v1::ResolvedJob& job, const Position& position, MemoryPlan& plan);

  DType dtype() const { return dtype_; }  // Model precision.
  const Position& position() const { return position_; }
  const ParameterTable& table() const { return table_; }
  int units() const { return static_cast<int>(table_.size()); }

  // In fp32 the weights serve as the master weights.
  bool has_separate_weights() const { return dtype_ != DType::kF32; }

  // Whether the rank keeps only its shard of a role.
  bool IsSharded(Role role) const;
  // Whether a unit's whole buffer is slot number `unit % kSlots`.
  bool TakesTurns(Role role, int unit) const {
    return IsSharded(role) && table_[unit].kind == UnitLayout::kBlock;
  }

  // What the rank updates.
  Tensor Shard(Role role, int unit) const;
  const Contents& InShard(int unit) const { return units_[unit].in_shard; }

  // What the model computes with: weights or gradients.
  Tensor Whole(Role role, int unit) const;
  const Contents& InWhole(int unit) const { return units_[unit].in_whole; }
  Tensor Matrix(Role role, ParameterRef parameter) const;  // Follows a tie.
  View Unit(Role role, int unit) const { return {*this, role, unit}; }

  // The part of a whole buffer that is the shard's.
  Tensor PartOfWhole(Role role, int unit) const {
    return Whole(role, unit).Elements(table_[unit].shard.first, table_[unit].shard.count);
  }

  // All that lasts from step to step: the shard if the role is sharded, and else the whole.
  Tensor Kept(Role role, int unit) const;
  void Zero(Role role, Stream& stream) const;

 private:
  struct UnitState {
    std::array<Tensor, 5> kept;      // By role.
    std::array<Tensor, 2> gathered;  // The embedding's or head's whole weights and gradients.
    Contents in_whole, in_shard;
  };

  const DType dtype_;
  const Position position_;
  const ParameterTable table_;
  std::vector<UnitState> units_;
  Tensor slots_[2][kSlots];  // For weights and for gradients.
};

}  // namespace lockstep
