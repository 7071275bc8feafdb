// The backward pass of layer norm, from one read of x and d_y.
//
// A block takes a band of rows, and its teams of warps take turns with them. Each thread keeps its
// own columns at hand: those of the row, and their sums down the band, from which a second,
// small launch makes the parameters' gradients.
#include <bit>

#include "kernels/cuda/norm_backward.cuh"

namespace lockstep::cuda {
namespace {

// A thread holds two or three packs of a row. With fewer, too few loads are in flight, and with
// more, a multiprocessor has registers for only one block.
constexpr int kFewestPacks = 2;
constexpr int kMostPacks = 3;
static_assert(kWidestOnePassNorm <= kMostPacks * kThreads * kPack);

// A team is the smallest power of two of warps that can hold a row.
struct Teams {
  explicit Teams(const Tensor& x)
      : height(CeilDiv(x.rows(), NormBandsOf(x.rows()))),
        bands(CeilDiv(x.rows(), height)),
        warps(static_cast<int>(std::bit_ceil<uint64_t>(CeilDiv(x.cols(), kMostPacks * kStrip)))),
        per_block(kWarps / warps),
        packs(x.cols() > kFewestPacks * warps * kStrip ? kMostPacks : kFewestPacks) {}

  // Returns the first column of pack number `index`, for warp number `member` of a team.
  __device__ int Strip(int index, int member) const { return (index * warps + member) * kStrip; }

  int64_t height, bands;
  int warps, per_block, packs;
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
__device__ RowSums AcrossTeam(RowSums own, int team, int warps, RowSums (&staging)[kWarps]) {
  own = {AcrossWarp(own.g), AcrossWarp(own.gn)};
  if (warps == 1) return own;
  if (Lane() == 0) staging[Warp()] = own;
  __syncthreads();
  RowSums total = {};
  for (int member = 0; member < warps; ++member) {
    const RowSums part = staging[team * warps + member];
    total = {total.g + part.g, total.gn + part.gn};
  }
  return total;
}

// Adds up the teams' sums for pack number `index`, into the block's row of `partials`. Every thread
// of the block must call it.
__device__ void StoreBandSums(const Pack& own, int index, const Teams& teams, int64_t width,
                              float* partials, StripStaging& staging) {
  if (partials == nullptr) return;
  Stage(own, staging);
  for (int member = 0; member < teams.warps; ++member) {
    const int64_t col = teams.Strip(index, member) + threadIdx.x;
    if (col < width) partials[blockIdx.x * width + col] = SumStaged(staging, member, teams.warps);
  }
  __syncthreads();
}

// d_x = (g - mean(g) - n mean(g n)) / deviation.
template <typename T, int kPacks>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 2 : 1)
    NormBackward(NormBackwardArguments<T> a, Teams teams) {
  __shared__ RowSums row_staging[2][kWarps];
  __shared__ StripStaging band_staging;
  __shared__ float d_shift[kPacks][kPack][kThreads];  // Each thread's own, for want of registers.
  const int team = Warp() / teams.warps, member = Warp() % teams.warps;
  const auto column = [&](int index) { return teams.Strip(index, member) + Lane() * kPack; };
  const int64_t first = blockIdx.x * teams.height;
  const int height =
      static_cast<int>(teams.height < a.rows - first ? teams.height : a.rows - first);
  const float share = 1.0F / a.width;

  Pack d_gain[kPacks] = {};
  for (auto& pack : d_shift) {
    LOCKSTEP_FOR_PACK(i) pack[i][threadIdx.x] = 0;
  }
  for (int turn = 0; turn * teams.per_block < height; ++turn) {
    // A team that has run out of rows must still come to its block's barriers.
    const int in_band = turn * teams.per_block + team;
    const int64_t row = first + in_band;
    const auto holds = [&](int index) { return in_band < height && column(index) < a.width; };

    StoredPair<T> inputs[kPacks] = {};
    StoredPack<T> d_residual[kPacks] = {};
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (!holds(p)) continue;
      inputs[p] = a.FetchInputs(row, column(p));
      d_residual[p] = a.FetchResidual(row, column(p));
    }

    RowSums sums = {};
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (!holds(p)) continue;
      sums.Add(a.Normalized(inputs[p].first, row, column(p)), inputs[p].second.Widen(),
               Load(a.gain, column(p), a.width));
    }
    sums = AcrossTeam(sums, team, teams.warps, row_staging[turn % 2]);
    const float mean_g = a.centered ? sums.g * share : 0;
    const float mean_gn = sums.gn * share;

#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (!holds(p)) continue;
      const Pack n = a.Normalized(inputs[p].first, row, column(p));
      const Pack d_y = inputs[p].second.Widen();
      const Pack gain = Load(a.gain, column(p), a.width);
      Pack d_x = d_residual[p].Widen();
      LOCKSTEP_FOR_PACK(i) {
        d_x.at[i] +=
            (d_y.at[i] * gain.at[i] - mean_g - n.at[i] * mean_gn) * a.statistics[2 * row + 1];
        d_gain[p].at[i] += d_y.at[i] * n.at[i];
      }
      if (a.d_shifts != nullptr) {
        LOCKSTEP_FOR_PACK(i) d_shift[p][i][threadIdx.x] += d_y.at[i];
      }
      Store(d_x, a.d_x + row * a.width, column(p), a.width);
    }
  }

#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    StoreBandSums(d_gain[p], p, teams, a.width, a.d_gains, band_staging);
    Pack shift_sums;
    LOCKSTEP_FOR_PACK(i) shift_sums.at[i] = d_shift[p][i][threadIdx.x];
    StoreBandSums(shift_sums, p, teams, a.width, a.d_shifts, band_staging);
  }
}

}  // namespace

void LaunchInOnePass(Queue& queue, const op::NormBackward& op, Tensor partials) {
  const Teams teams(op.x);
  const Tensor d_gains = partials.Rows(0, teams.bands);
  const Tensor d_shifts = partials.Rows(teams.bands, teams.bands);
  WithType(op.x.dtype(), [&]<typename T>(T) {
    LaunchBlocks(
        queue, teams.bands,
        teams.packs == kMostPacks ? NormBackward<T, kMostPacks> : NormBackward<T, kFewestPacks>,
        NormBackwardArguments<T>(op, d_gains, d_shifts), teams);
  });
  LaunchAddPartials(queue, d_gains, op.write, op.d_gain, op.d_shift);
}

}  // namespace lockstep::cuda
