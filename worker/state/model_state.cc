#include "worker/state/model_state.h"

#include <algorithm>

namespace lockstep {
namespace {

constexpr Use kUseOf[] = {Use::kWeights, Use::kGradients, Use::kMaster, Use::kMoments,
                          Use::kMoments};

ModelState::Contents ContentsOf(const UnitLayout& unit, Range elements) {
  ModelState::Contents contents;
  for (const Parameter& parameter : unit.parameters) {
    const Range held = Overlap(elements, {parameter.offset, parameter.size()});
    if (parameter.tie || held.count == 0) continue;
    contents.parameters.push_back(&parameter);
    contents.segments.push_back({held.first - elements.first, held.count, parameter.decay()});
  }
  return contents;
}

}  // namespace

DType DTypeOf(v1::Precision precision) {
  if (precision == v1::PRECISION_FP16) return DType::kF16;
  return precision == v1::PRECISION_BF16 ? DType::kBF16 : DType::kF32;
}

ModelState::ModelState(const v1::ResolvedJob& job, const Position& position, MemoryPlan& plan)
    : dtype_(DTypeOf(job.spec().precision())),
      position_(position),
      table_(MakeParameterTable(job.model(), position)),
      units_(table_.size()) {
  const DType gradients =
      job.spec().gradient_dtype() == v1::GRADIENT_DTYPE_MODEL ? dtype_ : DType::kF32;
  const DType dtypes[] = {dtype_, gradients, DType::kF32, DType::kF32, DType::kF32};
  for (int index = 0; index < std::ssize(dtypes); ++index) {
    const auto role = static_cast<Role>(index);
    if (role == Role::kMaster && !has_separate_weights()) continue;
    for (int unit = 0; unit < units(); ++unit) {
      const UnitLayout& layout = table_[unit];
      plan.Add(units_[unit].kept[index], dtypes[index], 1,
               IsSharded(role) ? layout.shard.count : layout.size, kUseOf[index]);
      if (role > Role::kGradients || !IsSharded(role)) continue;
      Tensor& whole =
          TakesTurns(role, unit) ? slots_[index][unit % kSlots] : units_[unit].gathered[index];
      if (whole.size() == 0)
        plan.Add(whole, dtypes[index], 1, layout.size);  // All blocks have one size.
    }
  }
  for (int unit = 0; unit < units(); ++unit) {
    units_[unit].in_whole = ContentsOf(table_[unit], {0, table_[unit].size});
    units_[unit].in_shard = ContentsOf(table_[unit], table_[unit].shard);
  }
}

Tensor ModelState::View::Joined(int first, int count) const {
  const std::vector<Parameter>& all = state_.table_[unit_].parameters;
  const Parameter &head = all[first], &tail = all[first + count - 1];
  const int64_t size = tail.offset + tail.size() - head.offset;
  const int64_t cols = head.shape.size() == 2 ? head.cols : size;
  return state_.Whole(role_, unit_).View(head.offset, size / cols, cols);
}

bool ModelState::IsSharded(Role role) const {
  return position_.zero >= (role == Role::kWeights ? 3 : role == Role::kGradients ? 2 : 1);
}

Tensor ModelState::Kept(Role role, int unit) const {
  if (role == Role::kMaster && !has_separate_weights()) return Shard(Role::kWeights, unit);
  return units_[unit].kept[static_cast<int>(role)];
}

Tensor ModelState::Shard(Role role, int unit) const {
  return IsSharded(role) ? Kept(role, unit) : PartOfWhole(role, unit);
}

Tensor ModelState::Whole(Role role, int unit) const {
  if (!IsSharded(role)) return Kept(role, unit);
  CHECK(role <= Role::kGradients);
  const int index = static_cast<int>(role);
  return TakesTurns(role, unit) ? slots_[index][unit % kSlots] : units_[unit].gathered[index];
}

Tensor ModelState::Matrix(Role role, ParameterRef parameter) const {
  const Parameter& row = table_[parameter.unit].parameters[parameter.index];
  return row.tie ? Matrix(role, *row.tie)
                 : Whole(role, parameter.unit).View(row.offset, row.rows, row.cols);
}

void ModelState::Zero(Role role, Stream& stream) const {
  for (int unit = 0; unit < units(); ++unit) stream.Run(op::Fill{Kept(role, unit), 0});
}

}  // namespace lockstep
