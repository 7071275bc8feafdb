#include "worker/optimizer/gradient_scan.h"

#include <cmath>

namespace lockstep {

GradientScan::GradientScan(const ModelState& state, MemoryPlan& plan) : state_(state) {
  for (int unit = 0; unit < state.units(); ++unit) {
    first_of_unit_.push_back(std::ssize(parameters_));
    parameters_.insert(parameters_.end(), state.Stored(unit).begin(), state.Stored(unit).end());
  }
  plan.Add(sums_, DType::kF64, 1, std::ssize(parameters_));
  plan.Add(host_sums_, DType::kF64, 1, std::ssize(parameters_), Memory::kHost);
}

void GradientScan::QueueUnit(int unit, Stream& stream) const {
  const std::vector<op::Segment>& segments = state_.Segments(unit);
  stream.Run(op::Scan{.gradients = state_.Flat(Role::kGradients, unit),
                      .segments = segments,
                      .sums = sums_.Elements(first_of_unit_[unit], std::ssize(segments))});
}

double GradientScan::OwnedSumOfSquares() const {
  const std::span<double> sums = HostValues<double>(host_sums_);
  double total = 0;
  for (size_t i = 0; i < sums.size(); ++i) {
    if (parameters_[i]->owner) total += sums[i];
  }
  return total;
}

void GradientScan::NameNonfinite(google::protobuf::RepeatedPtrField<std::string>& names) const {
  const std::span<double> sums = HostValues<double>(host_sums_);
  for (size_t i = sums.size(); i-- > 0 && names.size() < kMaxNames;) {
    if (!std::isfinite(sums[i])) *names.Add() = parameters_[i]->name;
  }
}

}  // namespace lockstep
