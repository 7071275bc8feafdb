#include "worker/model_state.h"

namespace lockstep {
DType DTypeOf(v1::Precision precision) {
  if (precision == v1::PRECISION_FP16) return DType::kF16;
  return precision == v1::PRECISION_BF16 ? DType::kBF16 : DType::kF32;
}

ModelState::ModelState(const v1::ResolvedJob& job, const Position& position, MemoryPlan& plan)
    : dtype_(DTypeOf(job.spec().precision())),
      table_(MakeParameterTable(job.model(), position)),
      units_(table_.size()) {
  for (int u = 0; u < units(); ++u) {
    UnitState& unit = units_[u];
    const auto add = [&](Role role, DType dtype) {
      plan.Add(unit.flats[static_cast<int>(role)], dtype, 1, table_[u].size);
    };
    if (has_separate_weights()) add(Role::kWeights, dtype_);
    add(Role::kGradients,
        job.spec().gradient_dtype() == v1::GRADIENT_DTYPE_MODEL ? dtype_ : DType::kF32);
    for (const Role role : {Role::kMaster, Role::kFirstMoment, Role::kSecondMoment})
      add(role, DType::kF32);
    for (const Parameter& parameter : table_[u].parameters) {
      if (parameter.tie) continue;
      unit.stored.push_back(&parameter);
      unit.segments.push_back({parameter.offset, parameter.size(), parameter.decay()});
    }
  }
}

Tensor ModelState::Flat(Role role, int unit) const {
  if (role == Role::kWeights && !has_separate_weights()) role = Role::kMaster;
  return units_[unit].flats[static_cast<int>(role)];
}

Tensor ModelState::Matrix(Role role, ParameterRef parameter) const {
  const Parameter& row = table_[parameter.unit].parameters[parameter.index];
  return row.tie ? Matrix(role, *row.tie)
                 : Flat(role, parameter.unit).View(row.offset, row.rows, row.cols);
}

void ModelState::Zero(Role role, Stream& stream) const {
  for (int unit = 0; unit < units(); ++unit) stream.Run(op::Fill{Flat(role, unit), 0});
}

}  // namespace lockstep
