#include "worker/optimizer/gradient_scan.h"

#include <algorithm>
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

void GradientScan::AddNorms(double loss_scale, v1::Vote& vote) const {
  const std::span<double> sums = HostValues<double>(host_sums_);
  double total = 0;
  std::vector<size_t> owned;
  for (size_t i = 0; i < sums.size(); ++i) {
    if (!parameters_[i]->owner) continue;
    total += sums[i];
    owned.push_back(i);
  }
  vote.set_squared_norm(total / (loss_scale * loss_scale));
  if (!std::isfinite(total)) return;
  std::ranges::stable_sort(owned, std::greater(), [&](size_t i) { return sums[i]; });
  owned.resize(std::min<size_t>(owned.size(), kMaxNames));
  for (const size_t i : owned) {
    v1::TensorNorm& norm = *vote.add_largest();
    norm.set_tensor(parameters_[i]->name);
    norm.set_squared_norm(sums[i] / (loss_scale * loss_scale));
  }
}

std::vector<size_t> GradientScan::FirstNonfinite() const {
  const std::span<double> sums = HostValues<double>(host_sums_);
  std::vector<size_t> found;
  for (size_t i = sums.size(); i-- > 0 && found.size() < kMaxNames;) {
    if (!std::isfinite(sums[i])) found.push_back(i);
  }
  return found;
}

void GradientScan::NameNonfinite(google::protobuf::RepeatedPtrField<std::string>& names) const {
  for (const size_t i : FirstNonfinite()) *names.Add() = parameters_[i]->name;
}

void GradientScan::NameNans(google::protobuf::RepeatedPtrField<std::string>& names) const {
  for (const size_t i : FirstNonfinite()) {
    if (std::isnan(HostValues<double>(host_sums_)[i])) *names.Add() = parameters_[i]->name;
  }
}

}  // namespace lockstep
