// The terms of op::Update that are the same for every element, for all back ends.
#pragma once

#include <cmath>

#include "kernels/ops.h"

namespace lockstep {

struct AdamWConstants {
  // These two are not multiplied in advance: with a large loss scale and a large gradient norm,
  // their product would underflow.
  float inverse_scale, clip;
  float beta1, one_minus_beta1;
  float beta2, one_minus_beta2;
  float shrink;        // 1 - lr weight_decay
  float step_size;     // lr / (1 - beta1^count)
  float v_correction;  // 1 / sqrt(1 - beta2^count)
  float epsilon;
};

inline AdamWConstants ConstantsOf(const op::Update& op) {
  const auto f = [](double value) { return static_cast<float>(value); };
  return {.inverse_scale = f(op.inverse_scale),
          .clip = f(op.clip),
          .beta1 = f(op.beta1),
          .one_minus_beta1 = f(1 - op.beta1),
          .beta2 = f(op.beta2),
          .one_minus_beta2 = f(1 - op.beta2),
          .shrink = f(1 - op.lr * op.weight_decay),
          .step_size = f(op.lr / (1 - std::pow(op.beta1, op.count))),
          .v_correction = f(1 / std::sqrt(1 - std::pow(op.beta2, op.count))),
          .epsilon = f(op.epsilon)};
}

}  // namespace lockstep
