// How the CUDA ops lay out their workspace. It needs none of CUDA, so that a memory plan can be
// made anywhere.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/device.h"
#include "kernels/measure.h"
#include "kernels/segments.h"

namespace lockstep::cuda {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

inline constexpr int64_t kGemmWorkspaceBytes = 32 << 20;  // What cuBLAS recommends for sm_90.

// Lays tensors out in a workspace, front to back. Without a workspace, it only measures how large
// one must be.
class Carver {
 public:
  explicit Carver(void* workspace = nullptr) : workspace_(static_cast<std::byte*>(workspace)) {}

  Tensor Take(DType dtype, int64_t rows, int64_t cols) {
    const Tensor taken(workspace_ == nullptr ? nullptr : workspace_ + bytes_, dtype, rows, cols);
    bytes_ += RoundUp(taken.bytes(), 256);
    return taken;
  }

  int64_t bytes() const { return bytes_; }

 private:
  std::byte* workspace_;
  int64_t bytes_ = 0;
};

// Long sums take two launches, with partial sums in the workspace between them. That fixes their
// order, which atomics would not. There are enough bands of rows to fill the device, and few enough
// for the second launch to be short.
constexpr int64_t BandsOf(int64_t rows) { return std::min<int64_t>(128, CeilDiv(rows, 32)); }

inline Tensor TakeColumnPartials(Carver& workspace, int64_t rows, int64_t cols) {
  return workspace.Take(DType::kF32, BandsOf(rows), cols);
}

// A norm's band is not cut into strips of columns, so it takes more bands to fill the device.
constexpr int64_t NormBandsOf(int64_t rows) { return std::min<int64_t>(768, CeilDiv(rows, 16)); }

// Takes room for the partial sums of a norm's gain and shift gradients.
inline Tensor TakeNormPartials(Carver& workspace, int64_t rows, int64_t cols) {
  return workspace.Take(DType::kF32, 2 * NormBandsOf(rows), cols);
}

// op::HeadNormBackward gives a block to each band of tokens. An H100 runs 384 of them at once.
constexpr int64_t HeadNormBandsOf(int64_t tokens) {
  return std::min<int64_t>(384, CeilDiv(tokens, 4));
}

// Takes room for the partial sums of the query gain's and the key gain's gradients.
inline Tensor TakeHeadNormPartials(Carver& workspace, int64_t tokens, int64_t head_width) {
  return workspace.Take(DType::kF32, 2 * HeadNormBandsOf(tokens), head_width);
}

inline constexpr int64_t kPieceSize = 8192;  // The elements of a segment that one block takes.

inline Tensor TakeScanPartials(Carver& workspace, int64_t elements) {
  return workspace.Take(DType::kF64, 1, elements / kPieceSize + kSegmentsPerChunk);
}

// op::Measure has at most this many blocks, which fill an H100. Each leaves one row.
inline Tensor TakeMeasurePartials(Carver& workspace) {
  return workspace.Take(DType::kByte, 1024, sizeof(Measured));
}

struct Heads {
  int64_t sequences, length, heads, head_width;
};

// The scratch of both of chunked attention's passes.
struct AttentionBuffers {
  static constexpr int64_t kChunk = 128;
  static constexpr int64_t kStrideMultiple = 8;  // Tensor cores want rows of whole 16-byte pieces.

  AttentionBuffers(Heads heads, DType dtype, Carver& scratch) : shape(heads) {
    const int64_t matrices = shape.sequences * shape.heads;
    const int64_t stride = RoundUp(shape.head_width, kStrideMultiple);
    qkv = scratch.Take(dtype, 3 * matrices * shape.length, stride);
    y = scratch.Take(dtype, matrices * shape.length, stride);
    d_qkv = scratch.Take(DType::kF32, 3 * matrices * shape.length, stride);
    const auto take_scores = [&](DType type) {
      return scratch.Take(type, matrices * std::min(kChunk, shape.length),
                          RoundUp(shape.length, kStrideMultiple));
    };
    scores = take_scores(DType::kF32);
    d_probabilities = take_scores(DType::kF32);
    probabilities = take_scores(dtype);
    d_scores = take_scores(dtype);
  }

  const Heads shape;
  Tensor qkv;
  Tensor y;  // The backward pass keeps d_y here.
  Tensor d_qkv;
  Tensor scores, d_probabilities, probabilities, d_scores;
};

// Ops take turns with the scratch, so it is as large as the largest of them needs.
inline int64_t WorkspaceBytesBeside(const Carver& attention, const Workload& workload) {
  const int64_t tokens = std::max<int64_t>(workload.sequences * workload.length, 1);
  Carver columns, norm, head_norm, scan, measure;
  TakeColumnPartials(columns, tokens, workload.widest);
  TakeNormPartials(norm, tokens, workload.norm_width > 0 ? workload.norm_width : workload.widest);
  TakeHeadNormPartials(head_norm, tokens, workload.head_width);
  TakeScanPartials(scan, workload.largest_scan);
  TakeMeasurePartials(measure);
  return kGemmWorkspaceBytes + std::max({columns.bytes(), norm.bytes(), head_norm.bytes(),
                                         scan.bytes(), measure.bytes(), attention.bytes()});
}

// Returns the size of a stream's workspace, with chunked attention.
inline int64_t WorkspaceBytes(const Workload& workload) {
  Carver attention;
  const AttentionBuffers unplaced(
      {workload.sequences, workload.length, workload.heads, workload.head_width}, workload.dtype,
      attention);
  return WorkspaceBytesBeside(attention, workload);
}

}  // namespace lockstep::cuda
