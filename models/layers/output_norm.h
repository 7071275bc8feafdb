// The RMS norm that some models put on the output of each half of a block.
#pragma once

#include <optional>

#include "models/layers/layer_builder.h"

namespace lockstep {

// Without a config it passes its input through, so a block treats all models alike.
class OutputNorm {
 public:
  OutputNorm(const std::optional<NormConfig>& config, LayerBuilder& builder);

  // Where the half writes what becomes `y`.
  Tensor Input(const Pass& pass, Tensor y) const { return gain_.unit < 0 ? y : pass[x_]; }

  // `bias` is still to be added to Input(). Writes `y`, and returns what is still to be added to
  // it.
  [[nodiscard]] Tensor Forward(const Pass& pass, Tensor bias, Tensor y) const;

  // Returns the gradient of Input().
  [[nodiscard]] Tensor Backward(const Pass& pass, Tensor d_y) const;

 private:
  float epsilon_ = 0;
  float gain_offset_ = 0;
  ParameterHandle gain_;
  TensorHandle x_;
  TensorHandle statistics_;
  TensorHandle d_x_;
};

}  // namespace lockstep
