#include "kernels/cuda/fused_attention.h"

#include <numeric>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "kernels/cuda/ops.h"
#include "kernels/errors.h"

namespace lockstep::cuda {
namespace {

// A forward pass over whole sequences needs next to no workspace, so it is one call.
Slice SliceOf(const FusedLayout& layout, bool backward) {
  const AttentionShape& shape = layout.shape;
  return backward || shape.packed ? layout.slice : Slice{shape.batch, shape.kv_heads};
}

// Returns where the slice that starts at a sequence and a KV head lies in the op's tensors.
SdpaTensors Locate(const op::AttentionBackward& op, const AttentionShape& shape, int64_t sequence,
                   int64_t kv_head) {
  const auto at = [&](const Tensor& tensor, int64_t head) -> void* {
    if (!tensor) return nullptr;
    return tensor.Rows(sequence * op.forward.length, 1).Elements(head * shape.head_width, 1).data();
  };
  const int64_t q = kv_head * shape.group(), k = shape.heads + kv_head, v = k + shape.kv_heads;
  const op::Attention& forward = op.forward;
  return {.q = at(forward.qkv, q),
          .k = at(forward.qkv, k),
          .v = at(forward.qkv, v),
          .y = at(forward.y, q),
          .statistics =
              forward.log_sum_exp.Elements((sequence * shape.heads + q) * forward.length, 1).data(),
          .d_q = at(op.d_qkv, q),
          .d_k = at(op.d_qkv, k),
          .d_v = at(op.d_qkv, v),
          .d_y = at(op.d_y, q)};
}

}  // namespace

SdpaGraph GraphOf(const FusedLayout& layout, bool backward) {
  const AttentionShape& whole = layout.shape;
  const Slice slice = SliceOf(layout, backward);
  SdpaGraph graph = {.shape = whole,
                     .qkv_stride = (whole.heads + 2 * whole.kv_heads) * whole.head_width,
                     .y_stride = whole.heads * whole.head_width,
                     .backward = backward,
                     .deterministic = layout.options.deterministic};
  graph.shape.batch = slice.batch;
  graph.shape.kv_heads = slice.kv_heads;
  graph.shape.heads = slice.kv_heads * whole.group();
  // Each slice's statistics start where those of the one before end.
  if (!whole.packed && graph.shape != whole)
    graph.statistics_alignment = std::gcd(16, 4 * slice.batch * graph.shape.heads * whole.length);
  return graph;
}

absl::StatusOr<FusedAttention> FusedAttention::Plan(const FusedLayout& layout, int gpu) {
  if (const std::string obstacle = layout.Obstacle(); !obstacle.empty())
    return UnsupportedError(obstacle);
  FusedAttention fused;
  fused.layout_ = layout;
  for (const bool backward : {true, false}) {
    const Sdpa*& plan = backward ? fused.backward_ : fused.forward_;
    ASSIGN_OR_RETURN(plan,
                     Sdpa::ForGpu(GraphOf(layout, backward), gpu, layout.options.architecture));
    if (plan->workspace_bytes() > layout.CudnnBytes()) {
      return UnsupportedError(absl::StrCat("cuDNN asks for ", plan->workspace_bytes(),
                                           " bytes of workspace, and the memory plan has ",
                                           layout.CudnnBytes()));
    }
  }
  return fused;
}

absl::Status FusedAttention::Run(const op::Attention& op, Context& context) const {
  return RunSlices({.forward = op}, context);
}

absl::Status FusedAttention::Run(const op::AttentionBackward& op, Context& context) const {
  return RunSlices(op, context);
}

absl::Status FusedAttention::RunSlices(const op::AttentionBackward& op, Context& context) const {
  Carver scratch(context.scratch.data());
  const FusedBuffers buffers(layout_, scratch);
  RETURN_IF_ERROR(context.Require(scratch));
  const bool backward = static_cast<bool>(op.d_y);
  const AttentionShape& shape = layout_.shape;
  const Slice slice = SliceOf(layout_, backward);
  const auto call = [&](const SdpaTensors& tensors) {
    return (backward ? backward_ : forward_)
        ->Run(context.queue.stream, tensors, buffers.cudnn.data());
  };

  for (int64_t first = 0; first < shape.batch; first += slice.batch) {
    for (int64_t kv_head = 0; kv_head < shape.kv_heads; kv_head += slice.kv_heads) {
      if (!shape.packed) {
        RETURN_IF_ERROR(call(Locate(op, shape, first, kv_head)));
        continue;
      }
      // Document offsets count from the micro-batch's first token, so every slice starts at
      // sequence 0.
      SdpaTensors tensors = Locate(op, shape, 0, kv_head);
      tensors.statistics = buffers.statistics.data();
      tensors.lengths = buffers.lengths.data();
      tensors.qkv_offsets = buffers.qkv_offsets.data();
      tensors.y_offsets = buffers.y_offsets.data();
      const DocumentSlice documents = {op.forward,
                                       first,
                                       kv_head * shape.group(),
                                       slice.kv_heads * shape.group(),
                                       buffers.statistics,
                                       buffers.lengths,
                                       buffers.qkv_offsets,
                                       buffers.y_offsets};
      LaunchDescribeDocuments(context.queue, documents, backward);
      RETURN_IF_ERROR(call(tensors));
      if (!backward) LaunchKeepStatistics(context.queue, documents);
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep::cuda
