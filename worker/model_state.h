// A rank's weights, gradients, master weights and moments, laid out as the parameter table says.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "job/parameters.h"
#include "kernels/device.h"
#include "worker/memory_plan.h"

namespace lockstep {

DType DTypeOf(v1::Precision precision);

enum class Role : uint8_t { kWeights, kGradients, kMaster, kFirstMoment, kSecondMoment };

class ModelState {
 public:
  // One unit's parameters in one role, by their index in the table.
  class View {
   public:
    View(const ModelState& state, Role role, int unit) : state_(state), role_(role), unit_(unit) {}
    Tensor operator[](int index) const { return state_.Matrix(role_, {unit_, index}); }

   private:
    const ModelState& state_;
    Role role_;
    int unit_;
  };

  ModelState(const v1::ResolvedJob& job, const Position& position, MemoryPlan& plan);

  DType dtype() const { return dtype_; }  // Model precision.
  const ParameterTable& table() const { return table_; }
  int units() const { return static_cast<int>(table_.size()); }

  // In fp32 the master weights serve as the weights.
  bool has_separate_weights() const { return dtype_ != DType::kF32; }

  Tensor Flat(Role role, int unit) const;
  Tensor Matrix(Role role, ParameterRef parameter) const;  // Follows a tie.
  View Unit(Role role, int unit) const { return {*this, role, unit}; }

  // The unit's parameters that have storage, and the same as segments of its flat buffers.
  const std::vector<const Parameter*>& Stored(int unit) const { return units_[unit].stored; }
  const std::vector<op::Segment>& Segments(int unit) const { return units_[unit].segments; }

  void Zero(Role role, Stream& stream) const;

 private:
  struct UnitState {
    std::array<Tensor, 5> flats;  // By role.
    std::vector<const Parameter*> stored;
    std::vector<op::Segment> segments;
  };

  const DType dtype_;
  const ParameterTable table_;
  std::vector<UnitState> units_;
};

}  // namespace lockstep
