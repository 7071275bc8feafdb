// Two ops that work on pairs of values: SwiGLU or GeGLU, and rotary position embeddings.
#include "kernels/cuda/simt.cuh"
#include "kernels/positions.h"

namespace lockstep::cuda {
namespace {

// Each warp takes a strip of one row, so all its lanes get the same row from the division.
struct Strips {
  explicit Strips(const Tensor& matrix)
      : rows(matrix.rows()), width(matrix.cols()), across(CeilDiv(width, kStrip)) {}

  int64_t blocks() const { return CeilDiv(rows * across, kWarps); }
  __device__ int64_t row() const { return WarpInGrid() / across; }
  __device__ int64_t col() const { return WarpInGrid() % across * kStrip + Lane() * kPack; }

  int64_t rows, width, across;
};

__device__ float Sigmoid(float x) { return 1 / (1 + expf(-x)); }

template <typename T, bool kGelu>
__global__ void __launch_bounds__(kThreads) SwiGlu(Strips strips, const T* gate_up, T* y) {
  const int64_t row = strips.row(), col = strips.col(), width = strips.width;
  if (row >= strips.rows || col >= width) return;
  const Pack gate = Load(gate_up + 2 * row * width, col, width);
  Pack values = Load(gate_up + (2 * row + 1) * width, col, width);
  LOCKSTEP_FOR_PACK(i)
  values.at[i] *= gate.at[i] * (kGelu ? GeluGate(gate.at[i]) : Sigmoid(gate.at[i]));
  Store(values, y + row * width, col, width);
}

template <typename T, bool kGelu>
__global__ void __launch_bounds__(kThreads)
    SwiGluBackward(Strips strips, const T* gate_up, const T* d_y, T* d_gate_up) {
  const int64_t row = strips.row(), col = strips.col(), width = strips.width;
  if (row >= strips.rows || col >= width) return;
  const Pack gate = Load(gate_up + 2 * row * width, col, width);
  Pack d_gate = Load(gate_up + (2 * row + 1) * width, col, width);
  Pack d_up = Load(d_y + row * width, col, width);
  LOCKSTEP_FOR_PACK(i) {
    const float open = kGelu ? GeluGate(gate.at[i]) : Sigmoid(gate.at[i]);
    d_gate.at[i] *=
        d_up.at[i] * (kGelu ? GeluSlope(gate.at[i]) : open + gate.at[i] * open * (1 - open));
    d_up.at[i] *= gate.at[i] * open;
  }
  Store(d_gate, d_gate_up + 2 * row * width, col, width);
  Store(d_up, d_gate_up + (2 * row + 1) * width, col, width);
}

// Each warp takes one token, and each lane a pack of pairs in one head at a time.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    Rotate(T* values, const float* angles, int64_t tokens, int64_t width, Positions positions,
           int heads, int half, float direction) {
  const int64_t token = WarpInGrid();
  if (token >= tokens) return;
  const float* cosines = angles + positions.Of(token) * 2 * half;
  const int packs_per_head = (half + kPack - 1) / kPack;
  for (int pack = Lane(); pack < heads * packs_per_head; pack += kWarp) {
    T* head = values + token * width + pack / packs_per_head * 2 * half;
    const int col = pack % packs_per_head * kPack;
    const Pack cosine = Load(cosines, col, half), sine = Load(cosines + half, col, half);
    Pack first = Load(head, col, half), second = Load(head + half, col, half);
    LOCKSTEP_FOR_PACK(i) {
      const float a = first.at[i], b = second.at[i], s = direction * sine.at[i];
      first.at[i] = a * cosine.at[i] - b * s;
      second.at[i] = b * cosine.at[i] + a * s;
    }
    Store(first, head, col, half);
    Store(second, head + half, col, half);
  }
}

}  // namespace

void Launch(Queue& queue, const op::SwiGlu& op) {
  const Strips strips(op.y);
  WithType(op.y.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, strips.blocks(), op.gelu ? SwiGlu<T, true> : SwiGlu<T, false>, strips,
                 As<T>(op.gate_up), As<T>(op.y));
  });
}

void Launch(Queue& queue, const op::SwiGluBackward& op) {
  const Strips strips(op.d_y);
  WithType(op.d_y.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, strips.blocks(),
                 op.gelu ? SwiGluBackward<T, true> : SwiGluBackward<T, false>, strips,
                 As<T>(op.gate_up), As<T>(op.d_y), As<T>(op.d_gate_up));
  });
}

void Launch(Queue& queue, const op::Rotate& op) {
  WithType(op.values.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, CeilDiv(op.values.rows(), kWarps), Rotate<T>, As<T>(op.values),
                 As<float>(op.angles), op.values.rows(), op.values.cols(),
                 Positions(op.documents, op.values.rows(), op.angles.rows()),
                 static_cast<int>(op.heads), static_cast<int>(op.angles.cols() / 2),
                 op.backward ? -1.0F : 1.0F);
  });
}

}  // namespace lockstep::cuda
