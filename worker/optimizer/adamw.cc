#include "worker/optimizer/adamw.h"

namespace lockstep {

void QueueUpdate(const v1::Decision& decision, const ModelState& state, Stream& stream) {
  for (int unit = 0; unit < state.units(); ++unit) {
    stream.Run(op::Update{
        .gradients = state.Flat(Role::kGradients, unit),
        .segments = state.Segments(unit),
        .master = state.Flat(Role::kMaster, unit),
        .m = state.Flat(Role::kFirstMoment, unit),
        .v = state.Flat(Role::kSecondMoment, unit),
        .weights = state.has_separate_weights() ? state.Flat(Role::kWeights, unit) : Tensor(),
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
