#include "worker/optimizer/adamw.h"

namespace lockstep {
namespace {

constexpr Role kFirstMoment = SlotRole(0);
constexpr Role kSecondMoment = SlotRole(1);

}  // namespace

std::vector<std::string> AdamW::Slots() const { return {"m", "v"}; }

void AdamW::QueueUpdate(const v1::Decision& decision, const ModelState& state,
                        const UpdateMeter& meter, Stream& stream) const {
  for (int unit = 0; unit < state.units(); ++unit) {
    const std::vector<op::Segment>& segments = state.InShard(Role::kMaster, unit).segments;
    if (segments.empty()) continue;  // The unit is frozen, or this shard is all padding.
    stream.Run(op::Update{
        .gradients = state.Shard(Role::kGradients, unit),
        .segments = segments,
        .master = state.Shard(Role::kMaster, unit),
        .m = state.Shard(kFirstMoment, unit),
        .v = state.Shard(kSecondMoment, unit),
        .weights = state.has_separate_weights() ? state.Shard(Role::kWeights, unit) : Tensor(),
        .inverse_scale = 1 / decision.loss_scale(),
        .clip = decision.clip_coefficient(),
        .lr = decision.learning_rate(),
        .beta1 = decision.beta1(),
        .beta2 = decision.beta2(),
        .epsilon = decision.epsilon(),
        .weight_decay = decision.weight_decay(),
        .count = decision.adam_count(),
        .moved = meter.SumsOf(unit)});
  }
}

}  // namespace lockstep
