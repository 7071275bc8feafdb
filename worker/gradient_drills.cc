#include "worker/gradient_drills.h"

#include <algorithm>
#include <limits>

namespace lockstep {
namespace {

// Padding and unused positions must keep their zeros, so only a block's matrix is filled whole.
int64_t ElementsToSpoil(const UnitLayout& unit, const Parameter& parameter) {
  if (parameter.slices.empty()) return 0;
  const Box& box = parameter.slices.front().box;
  const bool whole = unit.kind == UnitLayout::kBlock && box.cols.count == parameter.cols;
  return whole ? box.size() : box.cols.count;
}

// The value stays finite in its type, also when the other replicas' gradients are added to it.
float GrossValue(DType dtype, double loss_scale) {
  return static_cast<float>(std::min(1e4 * loss_scale, dtype == DType::kF16 ? 3e4 : 1e37));
}

}  // namespace

GradientDrills::GradientDrills(const v1::JobSpec& spec, const v1::StepOrder& order, int rank)
    : loss_scale_(order.loss_scale()) {
  const int acting_rank = RotatedRank(rank, order.rotation(), spec.parallel());
  for (const v1::Drill& drill : spec.inject()) {
    if (drill.value() <= v1::Drill::VALUE_NAN && drill.step() == order.step() &&
        drill.rank() == acting_rank && order.purpose() != v1::StepOrder::PURPOSE_CONTROL)
      drills_.push_back(&drill);
  }
  for (const v1::Drill& drill : order.spoil()) {
    if (drill.rank() == rank) drills_.push_back(&drill);
  }
}

void GradientDrills::Queue(const ModelState& state, int unit, bool last_micro_batch,
                           Stream& stream) const {
  using Limits = std::numeric_limits<float>;
  const UnitLayout& layout = state.table()[unit];
  for (const v1::Drill* drill : drills_) {
    const auto& parameters = layout.trained.parameters;
    const auto parameter = std::ranges::find(parameters, drill->tensor(), &Parameter::name);
    if (parameter == parameters.end()) continue;
    const Tensor gradients = state.Whole(Role::kGradients, unit);
    if (drill->value() <= v1::Drill::VALUE_NAN) {
      const bool nan = drill->value() == v1::Drill::VALUE_NAN;
      stream.Run(op::Fill{gradients.Elements(parameter->offset, 1),
                          nan ? Limits::quiet_NaN() : Limits::infinity()});
    } else if (last_micro_batch) {
      stream.Run(
          op::Fill{gradients.Elements(parameter->offset, ElementsToSpoil(layout, *parameter)),
                   GrossValue(gradients.dtype(), loss_scale_)});
    }
  }
}

}  // namespace lockstep
