#include "kernels/cuda/ops.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "kernels/errors.h"

namespace lockstep::cuda {
namespace {

template <typename OneLaunch>
absl::Status Enqueue(const OneLaunch& op, Context& context) {
  Launch(context.queue, op);
  return absl::OkStatus();
}

// Queues a product with its epilogue. Returns false, having queued nothing, if the caller must run
// the plain product and a kernel of ours instead.
absl::StatusOr<bool> TryEpilogue(const Product& product, Context& context) {
  const GeluEpilogues gelu = context.fast_paths.gelu;
  const bool has_gelu = product.gelu_input != nullptr;
  if (has_gelu && gelu == GeluEpilogues::kNever) return false;
  const absl::Status status = context.gemm->Run(product);
  if (IsUnsupported(status) && !(has_gelu && gelu == GeluEpilogues::kAlways)) return false;
  RETURN_IF_ERROR(status);
  return true;
}

absl::Status Enqueue(const op::Linear& op, Context& context) {
  RETURN_IF_ERROR(context.Require(Carver()));
  const Product plain = {
      Operand::Of(op.x), Operand::Of(op.weight, op.layout == op::WeightLayout::kOutIn),
      Operand::Of(op.y), op.x.rows(),
      op.y.cols(),       op.x.cols()};
  if (op.bias) {
    Product fused = plain;
    fused.epilogue = Epilogue::kBias;
    fused.bias = op.bias.data();
    if (op.activated) {
      fused.epilogue = Epilogue::kBiasGelu;
      fused.c = Operand::Of(op.activated);
      fused.gelu_input = op.y.data();
    }
    ASSIGN_OR_RETURN(const bool done, TryEpilogue(fused, context));
    if (done) return absl::OkStatus();
  }
  RETURN_IF_ERROR(context.gemm->Run(plain));
  if (op.bias || op.activated) LaunchBiasGelu(context.queue, op.y, op.bias, op.activated);
  return absl::OkStatus();
}

Operand OperandOf(const op::Columns& columns) {
  Operand operand = Operand::Of(columns.matrix, columns.transposed);
  operand.data = columns.matrix.Elements(columns.first, columns.count).data();
  return operand;
}

absl::Status Enqueue(const op::MatMul& op, Context& context) {
  RETURN_IF_ERROR(context.Require(Carver()));
  return context.gemm->Run({.a = OperandOf(op.a),
                            .b = OperandOf(op.b),
                            .c = OperandOf(op.c),
                            .m = op.c.rows(),
                            .n = op.c.cols(),
                            .k = op.a.cols(),
                            .alpha = op.scale,
                            .beta = op.write == op::Write::kAdd ? 1.0F : 0.0F});
}

absl::Status Enqueue(const op::Gelu& op, Context& context) {
  LaunchBiasGelu(context.queue, op.y, /*bias=*/Tensor(), op.activated);
  return absl::OkStatus();
}

// cuBLASLt has epilogues for a bias's gradient too, but they cannot add to it, and store it in the
// product's type.
absl::Status EnqueueColumnSums(Tensor values, op::Write write, Tensor sums, Context& context) {
  if (!sums) return absl::OkStatus();
  Carver scratch(context.scratch.data());
  const Tensor partials = TakeColumnPartials(scratch, values.rows(), values.cols());
  RETURN_IF_ERROR(context.Require(scratch));
  LaunchAddColumnSums(context.queue, values, write, sums, partials);
  return absl::OkStatus();
}

absl::Status EnqueueParameterGradients(const op::LinearBackward& op, Context& context) {
  RETURN_IF_ERROR(context.Require(Carver()));
  RETURN_IF_ERROR(EnqueueColumnSums(op.d_y, op.write, op.d_bias, context));
  if (!op.d_weight) return absl::OkStatus();
  const bool in_out = op.layout == op::WeightLayout::kInOut;
  const Tensor left = in_out ? op.x : op.d_y;
  const Tensor right = in_out ? op.d_y : op.x;
  Product product = {.a = Operand::Of(left, /*transposed=*/true),
                     .b = Operand::Of(right),
                     .c = Operand::Of(op.d_weight),
                     .m = left.cols(),
                     .n = right.cols(),
                     .k = op.x.rows(),
                     .beta = op.write == op::Write::kAdd ? 1.0F : 0.0F};
  if (op.write == op::Write::kAdd && op.d_weight.dtype() != DType::kF32 &&
      !context.fast_paths.first_arithmetic) {
    Carver scratch(context.scratch.data());
    const Tensor one = scratch.Take(DType::kF32, 1, 1);
    RETURN_IF_ERROR(context.Require(scratch));
    Launch(context.queue, op::Fill{one, 1});
    product.hidden_one = static_cast<const float*>(one.data());
  }
  return context.gemm->Run(product);
}

Product InputGradientOf(const op::LinearBackward& op) {
  return {.a = Operand::Of(op.d_y),
          .b = Operand::Of(op.weight, op.layout == op::WeightLayout::kInOut),
          .c = Operand::Of(op.d_x),
          .m = op.d_y.rows(),
          .n = op.d_x.cols(),
          .k = op.d_y.cols()};
}

absl::Status Enqueue(const op::LinearBackward& op, Context& context) {
  RETURN_IF_ERROR(EnqueueParameterGradients(op, context));
  return op.d_x ? context.gemm->Run(InputGradientOf(op)) : absl::OkStatus();
}

absl::Status Enqueue(const op::GeluBackward& op, Context& context) {
  Carver scratch(context.scratch.data());
  const Tensor partials = TakeColumnPartials(scratch, op.y.rows(), op.y.cols());
  RETURN_IF_ERROR(context.Require(scratch));
  Launch(context.queue, op, partials);
  return absl::OkStatus();
}

absl::Status Enqueue(const op::LinearGeluBackward& op, Context& context) {
  RETURN_IF_ERROR(EnqueueParameterGradients(op.linear, context));
  Product fused = InputGradientOf(op.linear);
  fused.epilogue = Epilogue::kGeluGradient;
  fused.gelu_input = op.gelu.y.data();
  ASSIGN_OR_RETURN(const bool done, TryEpilogue(fused, context));
  if (done) return EnqueueColumnSums(op.gelu.gradient, op.gelu.write, op.gelu.d_bias, context);
  RETURN_IF_ERROR(context.gemm->Run(InputGradientOf(op.linear)));
  return Enqueue(op.gelu, context);
}

absl::Status Enqueue(const op::NormBackward& op, Context& context) {
  CHECK(op.centered || !op.d_shift) << "an RMS norm has no shift";
  Carver scratch(context.scratch.data());
  const Tensor partials = TakeNormPartials(scratch, op.x.rows(), op.x.cols());
  RETURN_IF_ERROR(context.Require(scratch));
  if (!context.fast_paths.first_arithmetic && op.x.cols() <= kWidestOnePassNorm) {
    LaunchInOnePass(context.queue, op, partials);
  } else {
    LaunchInTwoPasses(context.queue, op, partials);
  }
  return absl::OkStatus();
}

absl::Status Enqueue(const op::HeadNormBackward& op, Context& context) {
  Carver scratch(context.scratch.data());
  const Tensor partials =
      TakeHeadNormPartials(scratch, op.gradient.rows(), op.forward.head_width());
  RETURN_IF_ERROR(context.Require(scratch));
  Launch(context.queue, op, partials);
  return absl::OkStatus();
}

absl::Status Enqueue(const op::Scan& op, Context& context) {
  Carver scratch(context.scratch.data());
  const Tensor partials = TakeScanPartials(scratch, op.gradients.size());
  RETURN_IF_ERROR(context.Require(scratch));
  Launch(context.queue, op, partials);
  return absl::OkStatus();
}

absl::Status Enqueue(const op::Update& op, Context& context) {
  Carver scratch(context.scratch.data());
  const Tensor partials = op.moved ? TakeScanPartials(scratch, op.gradients.size()) : Tensor();
  RETURN_IF_ERROR(context.Require(scratch));
  Launch(context.queue, op, partials);
  return absl::OkStatus();
}

absl::Status Enqueue(const op::Measure& op, Context& context) {
  Carver scratch(context.scratch.data());
  const Tensor partials = TakeMeasurePartials(scratch);
  RETURN_IF_ERROR(context.Require(scratch));
  Launch(context.queue, op, partials);
  return absl::OkStatus();
}

template <typename Pass>
absl::Status EnqueueAttention(const Pass& pass, const op::Attention& op, Context& context) {
  const auto fused = context.fast_paths.attention.find(AttentionShape::Of(op));
  if (fused == context.fast_paths.attention.end()) return RunChunkedAttention(pass, context);
  return fused->second.Run(pass, context);
}

absl::Status Enqueue(const op::Attention& op, Context& context) {
  return EnqueueAttention(op, op, context);
}
absl::Status Enqueue(const op::AttentionBackward& op, Context& context) {
  return EnqueueAttention(op, op.forward, context);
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
