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
      d_y_(builder.Scratch("column-parallel output gradient", builder.Activations(shape.outputs))) {
}

void ColumnParallelLinear::Forward(const Pass& pass, Tensor x, Tensor y, Tensor gelu) const {
  pass.stream.Run(op::Linear{.x = x,
                             .weight = pass.Weight(weight_),
                             .layout = layout_,
                             .bias = pass.Weight(bias_),
                             .y = y,
                             .activated = gelu});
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
  pass.group.AllReduce(pass.stream, d_x);
}

RowParallelLinear::RowParallelLinear(const LinearShape& shape, LayerBuilder& builder)
    : layout_(LayoutOf(shape)),
      weight_(builder.Bind(shape.weight)),
      bias_(builder.Bind(shape.bias)) {}

Tensor RowParallelLinear::Forward(const Pass& pass, Tensor x, Tensor y) const {
  pass.stream.Run(op::Linear{.x = x, .weight = pass.Weight(weight_), .layout = layout_, .y = y});
  pass.group.AllReduce(pass.stream, y);
  return pass.Weight(bias_);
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
