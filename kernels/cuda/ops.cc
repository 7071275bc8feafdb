#include "kernels/cuda/ops.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace lockstep::cuda {
namespace {

template <typename OneLaunch>
absl::Status Enqueue(const OneLaunch& op, Context& context) {
  Launch(context.queue, op);
  return absl::OkStatus();
}

// A bias alone goes in the product's epilogue, where it costs no pass over memory. With an
// activation there is a pass anyway, which adds the bias too.
absl::Status Enqueue(const op::Linear& op, Context& context) {
  RETURN_IF_ERROR(context.Require(Carver()));
  Product product = {
      Operand::Of(op.x), Operand::Of(op.weight, op.layout == op::WeightLayout::kOutIn),
      Operand::Of(op.y), op.x.rows(),
      op.y.cols(),       op.x.cols()};
  if (op.bias && !op.activated && reinterpret_cast<uintptr_t>(op.bias.data()) % kAlignment == 0) {
    product.bias = op.bias.data();
    if (absl::Status status = context.gemm->Run(product); !absl::IsUnimplemented(status))
      return status;
    product.bias = nullptr;
  }
  RETURN_IF_ERROR(context.gemm->Run(product));
  if (op.bias || op.activated) LaunchBiasGelu(context.queue, op.y, op.bias, op.activated);
  return absl::OkStatus();
}

absl::Status Enqueue(const op::LinearBackward& op, Context& context) {
  const int64_t tokens = op.x.rows();
  const int64_t in = op.x.cols();
  const int64_t out = op.d_y.cols();
  const bool in_out = op.layout == op::WeightLayout::kInOut;
  Carver scratch(context.scratch.data());
  const Tensor partials = op.d_bias ? TakeColumnPartials(scratch, tokens, out) : Tensor();
  RETURN_IF_ERROR(context.Require(scratch));

  if (op.d_bias) LaunchAddColumnSums(context.queue, op.d_y, op.d_bias, partials);
  RETURN_IF_ERROR(context.gemm->Run(
      {Operand::Of(op.d_y), Operand::Of(op.weight, in_out), Operand::Of(op.d_x), tokens, in, out}));
  const Tensor left = in_out ? op.x : op.d_y;
  const Tensor right = in_out ? op.d_y : op.x;
  return context.gemm->Run({.a = Operand::Of(left, /*transposed=*/true),
                            .b = Operand::Of(right),
                            .c = Operand::Of(op.d_weight),
                            .m = left.cols(),
                            .n = right.cols(),
                            .k = tokens,
                            .beta = 1});
}

template <typename Summing>
absl::Status EnqueueWithColumnSums(const Summing& op, const Tensor& summed, Context& context) {
  Carver scratch(context.scratch.data());
  const Tensor partials = TakeColumnPartials(scratch, summed.rows(), summed.cols());
  RETURN_IF_ERROR(context.Require(scratch));
  Launch(context.queue, op, partials);
  return absl::OkStatus();
}

absl::Status Enqueue(const op::GeluBackward& op, Context& context) {
  return EnqueueWithColumnSums(op, op.y, context);
}
absl::Status Enqueue(const op::NormBackward& op, Context& context) {
  return EnqueueWithColumnSums(op, op.x, context);
}

absl::Status Enqueue(const op::Scan& op, Context& context) {
  Carver scratch(context.scratch.data());
  const Tensor partials = TakeScanPartials(scratch, op.gradients.size());
  RETURN_IF_ERROR(context.Require(scratch));
  Launch(context.queue, op, partials);
  return absl::OkStatus();
}

absl::Status Enqueue(const op::Attention& op, Context& context) {
  return RunAttention(op, context);
}
absl::Status Enqueue(const op::AttentionBackward& op, Context& context) {
  return RunAttention(op, context);
}

absl::Status Enqueue(const op::Copy& op, Context& context) {
  CHECK_EQ(op.from.bytes(), op.to.bytes());
  context.queue.error = cudaMemcpyAsync(op.to.data(), op.from.data(), op.from.bytes(),
                                        cudaMemcpyDefault, context.queue.stream);
  return absl::OkStatus();
}

}  // namespace

absl::Status Context::Require(const Carver& carved) const {
  if (gemm != nullptr && carved.bytes() <= scratch.bytes()) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("an op needs ", kGemmWorkspaceBytes + carved.bytes(),
                                          " bytes of workspace, which the stream does not have"));
}

absl::Status Run(const Op& op, Context& context) {
  return std::visit([&](const auto& one) { return Enqueue(one, context); }, op);
}

}  // namespace lockstep::cuda
