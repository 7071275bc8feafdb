#include "kernels/cuda/fused_layout.h"

#include "absl/strings/str_format.h"

namespace lockstep::cuda {
namespace {

constexpr int kOldestArchitecture = 80;
constexpr int64_t kTile = 128;  // cuDNN pads lengths to whole tiles of at most this many tokens.

int64_t LargestDivisor(int64_t whole, int64_t most) {
  int64_t divisor = std::clamp<int64_t>(most, 1, whole);
  while (whole % divisor != 0) --divisor;
  return divisor;
}

}  // namespace

AttentionShape AttentionShape::Of(const Workload& workload) {
  const bool packed = workload.documents > 0;
  const int64_t length =
      packed && workload.longest_document > 0 ? workload.longest_document : workload.length;
  return {.dtype = workload.dtype,
          .packed = packed,
          .batch = packed ? workload.documents : workload.sequences,
          .length = length,
          .heads = workload.heads,
          .kv_heads = workload.kv_heads > 0 ? workload.kv_heads : workload.heads,
          .head_width = workload.head_width,
          .scale = op::ScaleOrDefault(workload.attention_scale, workload.head_width),
          .window = workload.window < length ? workload.window : 0};
}

AttentionShape AttentionShape::Of(const op::Attention& op) {
  return Of({.dtype = op.y.dtype(),
             .sequences = op.y.rows() / op.length,
             .length = op.length,
             .heads = op.heads,
             .head_width = op.head_width(),
             .kv_heads = op.heads / op.group(),
             .attention_scale = op.scale,
             .window = op.window,
             .documents = op.documents.offsets ? op.documents.offsets.size() - 1 : 0,
             .longest_document = op.documents.longest});
}

// Slices of sequences and of heads are all of one size, so that one plan serves them. The last
// slice of documents is padded with empty ones instead.
FusedLayout FusedLayout::For(const Workload& workload, FusedOptions options) {
  FusedLayout layout = {AttentionShape::Of(workload), options, {.batch = 1, .kv_heads = 1}};
  const AttentionShape& shape = layout.shape;
  const int64_t kv_heads_that_fit = kSliceBytes / layout.CudnnBytes();
  layout.slice.kv_heads = LargestDivisor(shape.kv_heads, kv_heads_that_fit);
  const int64_t most = std::max<int64_t>(kv_heads_that_fit / shape.kv_heads, 1);
  layout.slice.batch = shape.packed ? CeilDiv(shape.batch, CeilDiv(shape.batch, most))
                                    : LargestDivisor(shape.batch, most);
  return layout;
}

std::string FusedLayout::Obstacle() const {
  if (shape.dtype == DType::kF32) return "cuDNN has no fp32 attention";
  if (options.architecture < kOldestArchitecture)
    return absl::StrFormat("cuDNN's attention needs sm_%d", kOldestArchitecture);
  if (shape.head_width % 8 != 0)
    return absl::StrFormat("cuDNN needs a head width that is a multiple of 8, not %d",
                           shape.head_width);
  if (CudnnBytes() <= kMostBytes) return "";
  return absl::StrFormat("cuDNN would need %.0f GiB of workspace at length %d%s",
                         CudnnBytes() * 0x1p-30, shape.length,
                         options.deterministic ? ", unless deterministic is false" : "");
}

// These terms follow the sizes that cuDNN 9.19 reports. tests/cuda/cudnn_plans_test.cc checks
// against the real library that they are neither too small nor much too large.
int64_t FusedLayout::CudnnBytes() const {
  const int64_t length = RoundUp(shape.length, kTile);
  const int64_t queries = slice.batch * slice.kv_heads * shape.group() * length;
  const int major = options.architecture / 10;

  int64_t per_query = 4;  // The sum of d_y y.
  // Two 16-bit gradients of each head's own copy of the keys and values.
  if (shape.group() > 1) per_query += 2 * 2 * shape.head_width;
  if (options.deterministic && major != 10) {
    per_query += 2 * length;  // The 16-bit gradients of the query's scores.
  } else if (!options.deterministic || shape.group() > 1) {
    // The query's fp32 gradient. On cards other than Hopper and sm_10x, cuDNN keeps two copies.
    per_query += (major == 9 || major == 10 ? 1 : 2) * 4 * shape.head_width;
  }
  // cuDNN needs this much for each sequence, and a few times more for the call.
  constexpr int64_t kDescriptorBytes = 2048;
  return queries * per_query + (slice.batch + 4) * kDescriptorBytes;
}

FusedBuffers::FusedBuffers(const FusedLayout& layout, Carver& scratch)
    : cudnn(scratch.Take(DType::kByte, 1, layout.CudnnBytes())) {
  if (!layout.shape.packed) return;
  const int64_t documents = layout.slice.batch;
  statistics = scratch.Take(DType::kF32, documents * layout.slice.kv_heads * layout.shape.group(),
                            layout.shape.length);
  lengths = scratch.Take(DType::kI32, 1, documents);
  qkv_offsets = scratch.Take(DType::kByte, documents + 1, sizeof(int64_t));
  y_offsets = scratch.Take(DType::kByte, documents + 1, sizeof(int64_t));
}

int64_t WorkspaceBytes(const Workload& workload, const FusedLayout& layout) {
  Carver attention;
  const FusedBuffers unplaced(layout, attention);
  return WorkspaceBytesBeside(attention, workload);
}

}  // namespace lockstep::cuda
