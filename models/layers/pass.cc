#include "models/layers/pass.h"

namespace lockstep {

Tensor Pass::operator[](const TensorHandle& handle) const {
  const std::span<const Tensor> buffers = handle.kind == TensorHandle::kSaved     ? saved
                                          : handle.kind == TensorHandle::kScratch ? scratch
                                                                                  : constants;
  const Tensor& buffer = buffers[handle.index];
  CHECK_LE(handle.shape.bytes(), buffer.bytes());
  return {buffer.data(), handle.shape.dtype, handle.shape.rows, handle.shape.cols};
}

Tensor Pass::Weight(const ParameterHandle& parameter) const {
  if (parameter.unit < 0) return {};
  const UnitBuffers& unit = units[parameter.unit];
  const Tensor& flat = parameter.frozen ? unit.frozen_weights : unit.weights;
  return flat.View(parameter.offset, parameter.rows, parameter.cols);
}

Tensor Pass::Gradient(const ParameterHandle& parameter) const {
  if (parameter.unit < 0 || parameter.frozen) return {};
  return units[parameter.unit].gradients.View(parameter.offset, parameter.rows, parameter.cols);
}

op::ResidualNorm Residual::AddedTo(Tensor output) const {
  if (!x) return {.x = output};
  return {.x = x, .branch = output, .bias = bias, .sum = output};
}

}  // namespace lockstep
