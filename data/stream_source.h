// Samples that are cut from one stream of tokens.
#pragma once

#include <algorithm>

#include "data/held_out.h"
#include "data/sample_order.h"
#include "data/source.h"

namespace lockstep {

// The tokens after the last whole sample are left out, unless they are all that there is.
class StreamSource final : public Source {
 public:
  explicit StreamSource(const SourcePlan& plan)
      : tokens_{plan.first_token, TokensIn(plan.files)},
        length_(plan.length),
        held_out_(plan.held_out),
        split_(std::max<int64_t>((tokens_.count - 1) / length_, 1), plan.share, plan.share_seed),
        order_(samples(), plan.shuffle, plan.order_seed) {}

  int64_t samples() const override { return held_out_ ? split_.held() : split_.kept(); }

  Sample At(int64_t drawn) override {
    const int64_t index = held_out_ ? split_.Held(order_.At(drawn)) : split_.Kept(order_.At(drawn));
    return {.index = index,
            .pieces = {Overlap({tokens_.first + index * length_, length_ + 1}, tokens_)}};
  }

 private:
  const Range tokens_;
  const int64_t length_;
  const bool held_out_;
  const HeldOut split_;
  const SampleOrder order_;
};

}  // namespace lockstep
