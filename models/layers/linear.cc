#include "models/layers/linear.h"

namespace lockstep {
namespace {

op::WeightLayout LayoutOf(const LinearShape& shape) {
  return shape.format == LinearConfig::kConv1D ? op::WeightLayout::kInOut
                                               : op::WeightLayout::kOutIn;
}

}  // namespace

ColumnParallelLinear::ColumnParallelLinear(const LinearShape& shape, LayerBuilder& builder)
    : layout_(LayoutOf(shape)),
      weight_(builder.Bind(shape.weight)),
      bias_(builder.Bind(shape.bias)),
      adapter_(shape.adapter, builder),
      d_y_(builder.Scratch("column-parallel output gradient", builder.Activations(shape.outputs))) {
}

void ColumnParallelLinear::Forward(const Pass& pass, Tensor x, Tensor y, Tensor gelu) const {
  pass.stream.Run(op::Linear{.x = x,
                             .weight = pass.Weight(weight_),
                             .layout = layout_,
                             .bias = pass.Weight(bias_),
                             .y = y,
                             .activated = adapter_.empty() ? gelu : Tensor()});
  adapter_.Forward(pass, x, y);
  if (gelu && !adapter_.empty()) pass.stream.Run(op::Gelu{y, gelu});
}

void ColumnParallelLinear::Backward(const Pass& pass, Tensor x, Tensor d_x,
                                    bool bias_gradient_done) const {
  pass.stream.Run(op::LinearBackward{.x = x,
                                     .weight = pass.Weight(weight_),
                                     .layout = layout_,
                                     .d_y = pass[d_y_],
                                     .d_x = d_x,
                                     .d_weight = pass.Gradient(weight_),
                                     .d_bias = bias_gradient_done ? Tensor() : BiasGradient(pass),
                                     .write = pass.write});
  adapter_.Backward(pass, x, pass[d_y_], d_x);
  pass.group.AllReduce(pass.stream, d_x);
}

RowParallelLinear::RowParallelLinear(const LinearShape& shape, LayerBuilder& builder)
    : layout_(LayoutOf(shape)),
      weight_(builder.Bind(shape.weight)),
      bias_(builder.Bind(shape.bias)),
      adapter_(shape.adapter, builder) {}

Tensor RowParallelLinear::Forward(const Pass& pass, Tensor x, Tensor y) const {
  pass.stream.Run(op::Linear{.x = x, .weight = pass.Weight(weight_), .layout = layout_, .y = y});
  adapter_.Forward(pass, x, y);
  pass.group.AllReduce(pass.stream, y);
  return pass.Weight(bias_);
}

void RowParallelLinear::Backward(const Pass& pass, Tensor x, Tensor d_y, Tensor d_x) const {
  pass.stream.Run(BackwardOp(pass, x, d_y, d_x));
  adapter_.Backward(pass, x, d_y, d_x);
}

// A GPU can fuse the two, unless an adapter must add to the gradient between them.
void RowParallelLinear::BackwardWithGelu(const Pass& pass, Tensor x, Tensor d_y,
                                         const op::GeluBackward& gelu) const {
  if (adapter_.empty()) {
    pass.stream.Run(op::LinearGeluBackward{BackwardOp(pass, x, d_y, gelu.gradient), gelu});
  } else {
    Backward(pass, x, d_y, gelu.gradient);
    pass.stream.Run(gelu);
  }
}

op::LinearBackward RowParallelLinear::BackwardOp(const Pass& pass, Tensor x, Tensor d_y,
                                                 Tensor d_x) const {
  return {.x = x,
          .weight = pass.Weight(weight_),
          .layout = layout_,
          .d_y = d_y,
          .d_x = d_x,
          .d_weight = pass.Gradient(weight_),
          .d_bias = pass.Gradient(bias_),
          .write = pass.write};
}

}  // namespace lockstep
