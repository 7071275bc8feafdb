// The product of a vector with a matrix or with another vector, for when cuBLASLt refuses it.
#include "kernels/cuda/simt.cuh"

namespace lockstep::cuda {
namespace {

template <typename T>
__device__ T& ElementOf(const Operand& operand, int64_t matrix, int64_t row, int64_t col) {
  const int64_t within =
      operand.transposed ? col * operand.row_stride + row : row * operand.row_stride + col;
  return static_cast<T*>(operand.data)[matrix * operand.batch_stride + within];
}

template <typename T, typename Sum>
__global__ void __launch_bounds__(kThreads) ThinProduct(Product p) {
  const int64_t col = ThreadInGrid() % p.n;
  const int64_t row = ThreadInGrid() / p.n % p.m;
  const int64_t matrix = ThreadInGrid() / p.n / p.m;
  if (matrix >= p.batch) return;
  float sum = 0;
  for (int64_t i = 0; i < p.k; ++i) {
    sum += static_cast<float>(ElementOf<T>(p.a, matrix, row, i)) *
           static_cast<float>(ElementOf<T>(p.b, matrix, i, col));
  }
  Sum& result = ElementOf<Sum>(p.c, matrix, row, col);
  result =
      static_cast<Sum>(p.alpha * sum + (p.beta == 0 ? 0 : p.beta * static_cast<float>(result)));
}

}  // namespace

void LaunchThinProduct(Queue& queue, const Product& product) {
  WithTypes(product.a.dtype, product.c.dtype, [&]<typename T, typename Sum>(T, Sum) {
    LaunchBlocks(queue, CeilDiv(product.batch * product.m * product.n, kThreads),
                 ThinProduct<T, Sum>, product);
  });
}

}  // namespace lockstep::cuda
