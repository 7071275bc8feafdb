#include "data/blend.h"

#include <algorithm>
#include <numeric>

#include "job/blend_weights.h"

namespace lockstep {

Blend::Blend(const BlendHistory& history, int64_t batch_size) {
  std::vector<int64_t> drawn(history[0].weights_size());
  for (const v1::BlendWeights& next : history) {
    const int64_t first = (next.first_batch() - 1) * batch_size;
    if (!eras_.empty()) {
      const int64_t samples = first - eras_.back().first_sample;
      for (size_t i = 0; i < drawn.size(); ++i) drawn[i] += samples / kBlendPeriod * per_period_[i];
      for (int64_t i = 0; i < samples % kBlendPeriod; ++i) ++drawn[pattern_[i].source];
    }
    eras_.push_back({first, {next.weights().begin(), next.weights().end()}, drawn});
    Enter(eras_.size() - 1);
  }
}

Draw Blend::At(int64_t sample) {
  const size_t era =
      std::ranges::upper_bound(eras_, sample, {}, &Era::first_sample) - eras_.begin() - 1;
  if (era != entered_) Enter(era);
  const int64_t since = sample - eras_[era].first_sample;
  const auto [source, drawn] = pattern_[since % kBlendPeriod];
  return {source,
          eras_[era].drawn_before[source] + since / kBlendPeriod * per_period_[source] + drawn};
}

void Blend::Enter(size_t era) {
  entered_ = era;
  const std::vector<double>& weights = eras_[era].weights;
  const double all = std::accumulate(weights.begin(), weights.end(), 0.0);
  pattern_.clear();
  per_period_.assign(weights.size(), 0);
  std::vector<double> behind(weights.size());
  for (int64_t samples = 1; samples <= kBlendPeriod; ++samples) {
    for (size_t i = 0; i < weights.size(); ++i)
      behind[i] = weights[i] / all * samples - per_period_[i];
    const auto source = static_cast<int>(std::ranges::max_element(behind) - behind.begin());
    pattern_.push_back({source, per_period_[source]++});
  }
}

}  // namespace lockstep
