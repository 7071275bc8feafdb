// Kernels with a thread for each pack, and nothing shared between threads.
#include "kernels/cuda/simt.cuh"

namespace lockstep::cuda {
namespace {

int64_t BlocksFor(const Tensor& tensor) { return CeilDiv(tensor.size(), kThreads * kPack); }

__device__ float GeluGate(float x) {
  return 1 / (1 + expf(-x * (op::kGeluLinear + op::kGeluCubic * x * x)));
}

// A warp has a strip of one row, so the division is the same for all its lanes.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    BiasGelu(T* y, const T* bias, T* activated, int64_t rows, int64_t width, int64_t strips) {
  const int64_t row = WarpInGrid() / strips;
  const int64_t col = (WarpInGrid() - row * strips) * kStrip + Lane() * kPack;
  if (row >= rows || col >= width) return;
  Pack values = Load(y + row * width, col, width);
  if (bias != nullptr) values = Store(values + Load(bias, col, width), y + row * width, col, width);
  if (activated == nullptr) return;
  LOCKSTEP_FOR_PACK(i) values.at[i] *= GeluGate(values.at[i]);
  Store(values, activated + row * width, col, width);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) GeluBackward(const T* y, T* gradient, int64_t size) {
  const int64_t first = ThreadInGrid() * kPack;
  if (first >= size) return;
  const Pack inputs = Load(y, first, size);
  Pack values = Load(gradient, first, size);
  LOCKSTEP_FOR_PACK(i) {
    const float x = inputs.at[i];
    const float gate = GeluGate(x);
    values.at[i] *= gate + x * (gate * (1 - gate) * (op::kGeluLinear + 3 * op::kGeluCubic * x * x));
  }
  Store(values, gradient, first, size);
}

template <typename From, typename To>
__global__ void __launch_bounds__(kThreads) Cast(const From* from, To* to, int64_t size) {
  const int64_t first = ThreadInGrid() * kPack;
  if (first < size) Store(Load(from, first, size), to, first, size);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) Add(const T* term, T* sum, int64_t size) {
  const int64_t first = ThreadInGrid() * kPack;
  if (first < size) Store(Load(sum, first, size) + Load(term, first, size), sum, first, size);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) Fill(T* to, float value, int64_t size) {
  const int64_t first = ThreadInGrid() * kPack;
  Pack values;
  LOCKSTEP_FOR_PACK(i) values.at[i] = value;
  if (first < size) Store(values, to, first, size);
}

}  // namespace

void LaunchBiasGelu(Queue& queue, Tensor y, Tensor bias, Tensor activated) {
  const int64_t strips = CeilDiv(y.cols(), kStrip);
  WithType(y.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, CeilDiv(y.rows() * strips, kWarps), BiasGelu<T>, As<T>(y), As<T>(bias),
                 As<T>(activated), y.rows(), y.cols(), strips);
  });
}

void Launch(Queue& queue, const op::GeluBackward& op) {
  WithType(op.y.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, BlocksFor(op.y), GeluBackward<T>, As<T>(op.y), As<T>(op.gradient),
                 op.y.size());
  });
}

void Launch(Queue& queue, const op::Cast& op) {
  WithType(op.from.dtype(), [&]<typename From>(From) {
    WithType(op.to.dtype(), [&]<typename To>(To) {
      LaunchBlocks(queue, BlocksFor(op.to), Cast<From, To>, As<From>(op.from), As<To>(op.to),
                   op.to.size());
    });
  });
}

void Launch(Queue& queue, const op::Add& op) {
  WithType(op.sum.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, BlocksFor(op.sum), Add<T>, As<T>(op.term), As<T>(op.sum), op.sum.size());
  });
}

void Launch(Queue& queue, const op::Fill& op) {
  WithType(op.tensor.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, BlocksFor(op.tensor), Fill<T>, As<T>(op.tensor), op.value,
                 op.tensor.size());
  });
}

}  // namespace lockstep::cuda
