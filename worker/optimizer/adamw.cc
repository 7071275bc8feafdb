#include "worker/optimizer/adamw.h"

namespace lockstep {

void QueueUpdate(const v1::Decision& decision, const ModelState& state, Stream& stream) {
  for (int unit = 0; unit < state.units(); ++unit) {
    if (state.InShard(unit).segments.empty()) continue;  // It is all padding.
    stream.Run(op::Update{
        .gradients = state.Shard(Role::kGradients, unit),
        .segments = state.InShard(unit).segments,
        .master = state.Shard(Role::kMaster, unit),
        .m = state.Shard(Role::kFirstMoment, unit),
        .v = state.Shard(Role::kSecondMoment, unit),
        .weights = state.has_separate_weights() ? state.Shard(Role::kWeights, unit) : Tensor(),
        .inverse_scale = 1 / decision.loss_scale(),
        .clip = decision.clip_coefficient(),
        .lr = decision.learning_rate(),
        .beta1 = decision.beta1(),
        .beta2 = decision.beta2(),
        .epsilon = decision.epsilon(),
        .weight_decay = decision.weight_decay(),
        .count = decision.adam_count()});
  }
}

}  // namespace lockstep
