// Kernels with a thread for each pack, and nothing shared between threads.
#include "kernels/cuda/simt.cuh"

namespace lockstep::cuda {
namespace {

int64_t BlocksFor(const Tensor& tensor) { return CeilDiv(tensor.size(), kThreads * kPack); }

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
__global__ void __launch_bounds__(kThreads) Scale(T* values, float factor, int64_t size) {
  const int64_t first = ThreadInGrid() * kPack;
  if (first >= size) return;
  Pack pack = Load(values, first, size);
  LOCKSTEP_FOR_PACK(i) pack.at[i] *= factor;
  Store(pack, values, first, size);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) Fill(T* to, float value, int64_t size) {
  const int64_t first = ThreadInGrid() * kPack;
  Pack values;
  LOCKSTEP_FOR_PACK(i) values.at[i] = value;
  if (first < size) Store(values, to, first, size);
}

}  // namespace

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

void Launch(Queue& queue, const op::Scale& op) {
  WithType(op.values.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, BlocksFor(op.values), Scale<T>, As<T>(op.values), op.factor,
                 op.values.size());
  });
}

void Launch(Queue& queue, const op::Fill& op) {
  WithType(op.tensor.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, BlocksFor(op.tensor), Fill<T>, As<T>(op.tensor), op.value,
                 op.tensor.size());
  });
}

}  // namespace lockstep::cuda
