#include "coordinator/core/probes.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

namespace lockstep {
namespace {

double LargerOrNan(double a, double b) { return std::isnan(b) || b > a ? b : a; }

}  // namespace

// Ranks count the pipeline's stages slowest, so units first appear in the order of the forward
// pass.
void AddProbes(std::span<const v1::Vote> votes, v1::StepRecord& row) {
  std::map<std::string_view, v1::UnitProbe*> by_name;
  for (const v1::Vote& vote : votes) {
    for (const v1::UnitProbe& own : vote.units()) {
      v1::UnitProbe*& all = by_name[own.unit()];
      if (all == nullptr) (all = row.add_units())->set_unit(own.unit());
      all->set_largest_activation(LargerOrNan(all->largest_activation(), own.largest_activation()));
      all->set_largest_gradient(LargerOrNan(all->largest_gradient(), own.largest_gradient()));
      all->set_largest_weight_gradient(
          LargerOrNan(all->largest_weight_gradient(), own.largest_weight_gradient()));
      all->set_gradients(all->gradients() + own.gradients());
      all->set_tiny_gradients(all->tiny_gradients() + own.tiny_gradients());
    }
  }
}

std::string FirstOverflowedUnit(const v1::StepRecord& row) {
  for (const v1::UnitProbe& unit : row.units()) {
    if (!std::isfinite(unit.largest_activation())) return unit.unit();
  }
  return "";
}

void ReadProbes(const v1::StepRecord& row, v1::Precision precision, v1::Readings& readings) {
  constexpr double kLargestFp16 = 65504;
  double largest = 0, tiny = 0, count = 0;
  for (const v1::UnitProbe& unit : row.units()) {
    largest =
        LargerOrNan(largest, LargerOrNan(unit.largest_gradient(), unit.largest_weight_gradient()));
    // Most tokens of a vocabulary are so unlikely that their logits' gradients vanish at any scale.
    if (unit.unit() == "head") continue;
    tiny += static_cast<double>(unit.tiny_gradients());
    count += static_cast<double>(unit.gradients());
  }
  if (count == 0 || !std::isfinite(largest)) return;
  readings.set_underflow_ratio(tiny / count);
  const double limit =
      precision == v1::PRECISION_FP16 ? kLargestFp16 : std::numeric_limits<float>::max();
  if (largest > 0) readings.set_headroom_bits(std::log2(limit / largest));
}

}  // namespace lockstep
