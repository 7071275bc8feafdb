// The vote of a simulated worker.
#pragma once

#include "proto/control.pb.h"

namespace lockstep {

// As large as a real one: it has a share of the norm for each tensor of the benchmark's model.
inline v1::Vote SampleVote(const v1::StepOrder& order) {
  constexpr int kTensors = 76;
  v1::Vote vote;
  vote.set_step(order.step());
  vote.set_round(order.round());
  vote.set_loss_scale(order.loss_scale());
  vote.set_loss_sum(700);
  vote.set_tokens(256);
  vote.set_squared_norm(0.5);
  vote.set_compute_seconds(0.25);
  vote.mutable_norm_shares()->Resize(kTensors, 1.0F / kTensors);
  return vote;
}

}  // namespace lockstep
