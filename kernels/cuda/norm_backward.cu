// The backward pass of layer norm, from one read of x and d_y.
//
// A team of warps takes a band of rows, one row at a time. Each thread keeps its own columns in
// registers: those of the row, and their sums down the band, from which a second, small launch
// makes the parameters' gradients.
#include <algorithm>
#include <bit>

#include "kernels/cuda/norm_backward.cuh"

namespace lockstep::cuda {
namespace {

// The most packs of a row that one thread holds. More would cost occupancy.
constexpr int kMostPacks = 2;
static_assert(kWidestOnePassNorm == kMostPacks * kThreads * kPack);

struct Teams {
  explicit Teams(const Tensor& x)
      : bands(NormBandsOf(x.rows())),
        height(CeilDiv(x.rows(), bands)),
        warps(static_cast<int>(
            std::min<uint64_t>(std::bit_ceil<uint64_t>(CeilDiv(x.cols(), kStrip)), kWarps))),
        packs(x.cols() > kWarps * kStrip ? kMostPacks : 1) {}

  int64_t blocks() const { return CeilDiv(bands, kWarps / warps); }

  __device__ int64_t band() const {
    return int64_t{blockIdx.x} * (kWarps / warps) + Warp() / warps;
  }
  // Returns the first column of this thread's pack number `index`.
  __device__ int64_t Column(int index) const {
    return index * warps * kStrip + Warp() % warps * kStrip + Lane() * kPack;
  }

  int64_t bands, height;
  int warps, packs;
};

// With n the normalised row and g = d_y gain, these are the sums of g and of g n.
struct RowSums {
  float g, gn;

  __device__ void Add(const Pack& n, const Pack& d_y, const Pack& gain) {
    LOCKSTEP_FOR_PACK(i) {
      g += d_y.at[i] * gain.at[i];
      gn += d_y.at[i] * gain.at[i] * n.at[i];
    }
  }
};

// Sums over the threads of a team. Every thread of the block must call it. Successive calls
// alternate between two `staging` buffers, which saves a second barrier.
__device__ RowSums AcrossTeam(RowSums own, int warps, RowSums (&staging)[kWarps]) {
  own = {AcrossWarp(own.g), AcrossWarp(own.gn)};
  if (warps == 1) return own;
  if (Lane() == 0) staging[Warp()] = own;
  __syncthreads();
  RowSums total = {};
  for (int warp = 0; warp < warps; ++warp) {
    const RowSums part = staging[Warp() / warps * warps + warp];
    total = {total.g + part.g, total.gn + part.gn};
  }
  return total;
}

// d_x = (g - mean(g) - n mean(g n)) / deviation.
template <typename T, int kPacks>
__global__ void __launch_bounds__(kThreads, kMostPacks / kPacks)
    NormBackward(NormBackwardArguments<T> a, Teams teams) {
  __shared__ RowSums staging[2][kWarps];
  Pack d_gain[kPacks] = {};
  Pack d_shift[kPacks] = {};
  for (int64_t turn = 0; turn < teams.height; ++turn) {
    // A team that has run out of rows must still come to its block's barriers.
    const int64_t row = teams.band() * teams.height + turn;
    if (row >= a.rows && teams.warps == 1) break;
    const auto holds = [&](int64_t col) { return row < a.rows && col < a.width; };

    Pack n[kPacks] = {};
    Pack d_y[kPacks] = {};
    RowSums sums = {};
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const int64_t col = teams.Column(p);
      if (!holds(col)) continue;
      n[p] = a.Normalized(row, col);
      d_y[p] = Load(a.d_y + row * a.width, col, a.width);
      sums.Add(n[p], d_y[p], a.gain.At(col, a.width));
    }
    sums = AcrossTeam(sums, teams.warps, staging[turn % 2]);
    const float mean_g = a.centered ? sums.g / a.width : 0;
    const float mean_gn = sums.gn / a.width;

#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const int64_t col = teams.Column(p);
      if (!holds(col)) continue;
      const Pack gain = a.gain.At(col, a.width);
      Pack d_x =
          a.d_residual != nullptr ? Load(a.d_residual + row * a.width, col, a.width) : Pack{};
      LOCKSTEP_FOR_PACK(i) {
        d_x.at[i] +=
            (d_y[p].at[i] * gain.at[i] - mean_g - n[p].at[i] * mean_gn) * a.statistics[2 * row + 1];
        d_gain[p].at[i] += d_y[p].at[i] * n[p].at[i];
        d_shift[p].at[i] += d_y[p].at[i];
      }
      Store(d_x, a.d_x + row * a.width, col, a.width);
    }
  }

#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const int64_t col = teams.Column(p);
    if (teams.band() >= teams.bands || col >= a.width) continue;
    if (a.d_gains != nullptr) Store(d_gain[p], a.d_gains + teams.band() * a.width, col, a.width);
    if (a.d_shifts != nullptr) Store(d_shift[p], a.d_shifts + teams.band() * a.width, col, a.width);
  }
}

}  // namespace

void LaunchInOnePass(Queue& queue, const op::NormBackward& op, Tensor partials) {
  const Teams teams(op.x);
  const Tensor d_gains = partials.Rows(0, teams.bands);
  const Tensor d_shifts = partials.Rows(teams.bands, teams.bands);
  WithType(op.x.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, teams.blocks(),
                 teams.packs == 1 ? NormBackward<T, 1> : NormBackward<T, kMostPacks>,
                 NormBackwardArguments<T>(op, d_gains, d_shifts), teams);
  });
  LaunchAddPartials(queue, d_gains, op.write, op.d_gain, op.d_shift);
}

}  // namespace lockstep::cuda
