// The residual connection and layer norm, with a warp for each row. A lane reads again only what
// it read or wrote itself, which is then in cache, so no barrier is needed.
#include "kernels/cuda/simt.cuh"

namespace lockstep::cuda {
namespace {

template <typename T>
struct ForwardArguments {
  const T *x, *branch, *bias;
  Gain<T> gain;
  const T* shift;
  T *sum, *y;
  float* statistics;
  float epsilon;
  int64_t rows, width;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) ResidualNorm(ForwardArguments<T> a) {
  const int64_t row = WarpInGrid();
  if (row >= a.rows) return;
  const int64_t start = row * a.width;

  float total = 0;
  for (int64_t col = Lane() * kPack; col < a.width; col += kStrip) {
    Pack x = Load(a.x + start, col, a.width);
    if (a.branch != nullptr) {
      Pack branch = Load(a.branch + start, col, a.width);
      if (a.bias != nullptr) branch = branch + Load(a.bias, col, a.width);
      x = Store(x + branch, a.sum + start, col, a.width);
    }
    LOCKSTEP_FOR_PACK(i) total += x.at[i];
  }
  if (a.gain.stored == nullptr) return;

  // The variance takes a second pass, because the mean of squares less the squared mean would
  // cancel when the mean is large.
  const T* input = (a.branch != nullptr ? a.sum : a.x) + start;
  const float mean = a.shift != nullptr ? AcrossWarp(total) / a.width : 0;
  float squares = 0;
  for (int64_t col = Lane() * kPack; col < a.width; col += kStrip) {
    const Pack x = Load(input, col, a.width, mean);
    LOCKSTEP_FOR_PACK(i) squares += (x.at[i] - mean) * (x.at[i] - mean);
  }
  const float inverse_deviation = 1 / sqrtf(AcrossWarp(squares) / a.width + a.epsilon);
  if (Lane() < 2) a.statistics[2 * row + Lane()] = Lane() == 0 ? mean : inverse_deviation;

  for (int64_t col = Lane() * kPack; col < a.width; col += kStrip) {
    Pack y = Load(input, col, a.width);
    const Pack gain = a.gain.At(col, a.width);
    const Pack shift = a.shift != nullptr ? Load(a.shift, col, a.width) : Pack{};
    LOCKSTEP_FOR_PACK(i) y.at[i] = (y.at[i] - mean) * inverse_deviation * gain.at[i] + shift.at[i];
    Store(y, a.y + start, col, a.width);
  }
}

}  // namespace

void Launch(Queue& queue, const op::ResidualNorm& op) {
  WithType(op.x.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, CeilDiv(op.x.rows(), kWarps), ResidualNorm<T>,
                 {As<T>(op.x),
                  As<T>(op.branch),
                  As<T>(op.bias),
                  {As<T>(op.gain), op.gain_offset},
                  As<T>(op.shift),
                  As<T>(op.sum),
                  As<T>(op.y),
                  As<float>(op.statistics),
                  op.epsilon,
                  op.x.rows(),
                  op.x.cols()});
  });
}

}  // namespace lockstep::cuda
