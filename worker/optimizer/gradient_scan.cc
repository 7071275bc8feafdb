#include "worker/optimizer/gradient_scan.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/random.h"

namespace lockstep {

GradientScan::GradientScan(const ModelState& state, Scope scope, int passes, MemoryPlan& plan)
    : state_(state), scope_(scope) {
  for (int unit = 0; unit < state.units(); ++unit) {
    first_of_unit_.push_back(std::ssize(parameters_));
    std::ranges::copy(ContentsOf(unit).parameters, std::back_inserter(parameters_));
  }
  const int64_t cols =
      std::max<int64_t>(std::ssize(parameters_), 1);  // A shard may be all padding.
  plan.Add(sums_, DType::kF64, passes, cols);
  plan.Add(host_sums_, DType::kF64, passes, cols, Use::kHost);
}

// Some units are scanned in one pass only, and their other rows must be 0.
void GradientScan::QueueReset(Stream& stream) const {
  if (sums_.rows() > 1) stream.Run(op::ZeroDoubles(sums_));
}

void GradientScan::QueueUnit(int unit, int pass, Stream& stream) const {
  const std::vector<op::Segment>& segments = ContentsOf(unit).segments;
  if (segments.empty()) return;
  stream.Run(op::Scan{
      .gradients = scope_ == Scope::kWhole ? state_.Whole(Role::kGradients, unit)
                                           : state_.Shard(Role::kGradients, unit),
      .segments = segments,
      .sums =
          sums_.Rows(pass % sums_.rows(), 1).Elements(first_of_unit_[unit], std::ssize(segments))});
}

double GradientScan::SumOf(size_t index) const {
  double sum = 0;
  for (int64_t pass = 0; pass < host_sums_.rows(); ++pass)
    sum += HostValues<double>(host_sums_.Rows(pass, 1))[index];
  return sum;
}

void GradientScan::AddNorms(double loss_scale, v1::Vote& vote) const {
  double total = 0;
  for (size_t i = 0; i < parameters_.size(); ++i) total += parameters_[i]->owner ? SumOf(i) : 0;
  vote.set_squared_norm(total / (loss_scale * loss_scale));
  if (!std::isfinite(total) || total == 0) return;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (!parameters_[i]->owner) continue;
    vote.mutable_norm_shares()->Resize(parameters_[i]->id, 0);
    vote.add_norm_shares(static_cast<float>(SumOf(i) / total));
  }
}

v1::LocalResult GradientScan::Summarize(double loss_sum) const {
  // NaNs differ in their payloads from one kind of device to the next.
  const auto bits = [](double sum) { return std::isnan(sum) ? 1 : std::bit_cast<uint64_t>(sum); };
  RandomKey hash(bits(loss_sum));
  double total = 0;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    hash = hash.For(bits(SumOf(i)));
    total += SumOf(i);
  }
  v1::LocalResult result;
  result.set_sums(hash.Bits(0));
  result.set_squared_norm(total);
  return result;
}

std::vector<size_t> GradientScan::FirstNonfinite() const {
  std::vector<size_t> found;
  for (size_t i = parameters_.size(); i-- > 0 && found.size() < kMaxNames;) {
    if (!std::isfinite(SumOf(i))) found.push_back(i);
  }
  return found;
}

void GradientScan::NameNonfinite(google::protobuf::RepeatedPtrField<std::string>& names) const {
  for (const size_t i : FirstNonfinite()) *names.Add() = parameters_[i]->name;
}

void GradientScan::NameNans(google::protobuf::RepeatedPtrField<std::string>& names) const {
  for (const size_t i : FirstNonfinite()) {
    if (std::isnan(SumOf(i))) *names.Add() = parameters_[i]->name;
  }
}

}  // namespace lockstep
