// RMSNorm over each query head and key head of a joined QKV tensor.
//
// A head is narrower than what a warp loads at once, so a team of neighbouring lanes takes a head,
// one pack for each lane, and neighbouring teams take neighbouring heads. A warp's accesses are
// then contiguous, and a head of up to kStrip elements is read once and stays in registers. Of a
// wider head, the columns past the first strip are read twice.
#include <algorithm>
#include <bit>

#include "kernels/cuda/column_sums.cuh"

namespace lockstep::cuda {
namespace {

// The op's shape, and how threads share it out.
struct HeadTeams {
  explicit HeadTeams(const op::HeadNorm& op)
      : tokens(op.qkv.rows()),
        heads(static_cast<int>(op.heads)),
        kv_heads(static_cast<int>(op.kv_heads)),
        width(static_cast<int>(op.head_width())),
        lanes(static_cast<int>(
            std::min<uint64_t>(std::bit_ceil<uint64_t>(CeilDiv(width, kPack)), kWarp))) {}

  constexpr int normed_heads() const { return heads + kv_heads; }
  constexpr int all_heads() const { return heads + 2 * kv_heads; }
  constexpr int per_block() const { return kThreads / lanes; }

  // This thread's team within its block, and the first column of its first pack.
  __device__ int team() const { return static_cast<int>(threadIdx.x) / lanes; }
  __device__ int column() const { return static_cast<int>(threadIdx.x) % lanes * kPack; }

  // Sums over the lanes of each team. Every lane of the warp must call it.
  __device__ float AcrossTeam(float value) const {
    for (int distance = lanes / 2; distance > 0; distance /= 2)
      value += __shfl_xor_sync(0xFFFFFFFF, value, distance);
    return value;
  }

  // Sums over the lanes of a warp that have the same columns. Every lane must call it.
  __device__ Pack AcrossTeamsOfWarp(Pack sum) const {
    for (int distance = lanes; distance < kWarp; distance *= 2) {
      LOCKSTEP_FOR_PACK(i) sum.at[i] += __shfl_xor_sync(0xFFFFFFFF, sum.at[i], distance);
    }
    return sum;
  }

  int64_t tokens;
  int heads, kv_heads, width;
  int lanes;  // In a team. It is a power of two.
};

__device__ Pack Scaled(Pack pack, float factor) {
  LOCKSTEP_FOR_PACK(i) pack.at[i] *= factor;
  return pack;
}

__device__ Pack Times(Pack a, const Pack& b) {
  LOCKSTEP_FOR_PACK(i) a.at[i] *= b.at[i];
  return a;
}

__device__ float Dot(const Pack& a, const Pack& b) {
  float sum = 0;
  LOCKSTEP_FOR_PACK(i) sum += a.at[i] * b.at[i];
  return sum;
}

// A team takes one head of one token. The teams of value heads only copy.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    HeadNorm(HeadTeams teams, const T* qkv, Gain<T> query_gain, Gain<T> key_gain, float epsilon,
             T* y, float* statistics) {
  const int64_t row = int64_t{blockIdx.x} * teams.per_block() + teams.team();
  const int64_t token = row / teams.all_heads();
  const int head = static_cast<int>(row - token * teams.all_heads());
  const int own = teams.column(), width = teams.width;
  // A lane with nothing to do must still take part in its warp's shuffles.
  const bool active = token < teams.tokens && own < width;
  const bool normed = head < teams.normed_heads();
  const int64_t start = row * width;

  const Pack first = active ? Load(qkv + start, own, width) : Pack{};
  float squares = Dot(first, first);
  for (int col = own + kStrip; active && normed && col < width; col += kStrip) {
    const Pack x = Load(qkv + start, col, width);
    squares += Dot(x, x);
  }
  const float inverse_rms = 1 / sqrtf(teams.AcrossTeam(squares) / width + epsilon);
  if (!active) return;

  if (normed && own == 0) statistics[token * teams.normed_heads() + head] = inverse_rms;
  const Gain<T> gain = head < teams.heads ? query_gain : key_gain;
  for (int col = own; col < width; col += kStrip) {
    Pack x = col == own ? first : Load(qkv + start, col, width);
    if (normed) x = Times(Scaled(x, inverse_rms), gain.At(col, width));
    Store(x, y + start, col, width);
  }
}

template <typename T>
struct BackwardArguments {
  HeadTeams teams;
  int64_t height;  // The tokens in a band.
  const T* qkv;
  Gain<T> query_gain, key_gain;
  const float* statistics;
  T* gradient;
  float *query_partials, *key_partials;  // [bands, width], or null for a frozen gain.
};

// With n the normalized head and g = d_y gain: d_x = (g - n mean(g n)) / rms.
__device__ Pack InputGradient(Pack g, const Pack& n, float mean_gn, float inverse_rms) {
  LOCKSTEP_FOR_PACK(i) g.at[i] = (g.at[i] - n.at[i] * mean_gn) * inverse_rms;
  return g;
}

// Overwrites one head's d_y with d_x, given this lane's first packs of n and g. Every lane of the
// warp must call it.
template <typename T>
__device__ void WriteInputGradient(const HeadTeams& teams, bool active, const T* x, Gain<T> gain,
                                   float inverse_rms, const Pack& n, const Pack& g, T* gradient) {
  const int own = teams.column(), width = teams.width;
  const auto n_at = [&](int col) { return Scaled(Load(x, col, width), inverse_rms); };
  const auto g_at = [&](int col) { return Times(Load(gradient, col, width), gain.At(col, width)); };
  float sum_gn = Dot(g, n);
#pragma unroll 1
  for (int col = own + kStrip; active && col < width; col += kStrip)
    sum_gn += Dot(g_at(col), n_at(col));
  const float mean_gn = teams.AcrossTeam(sum_gn) / width;
  if (!active) return;
  Store(InputGradient(g, n, mean_gn, inverse_rms), gradient, own, width);
#pragma unroll 1
  for (int col = own + kStrip; col < width; col += kStrip)
    Store(InputGradient(g_at(col), n_at(col), mean_gn, inverse_rms), gradient, col, width);
}

// A block takes a band of tokens: first their query heads, and then their key heads. Each thread
// sums the gain's gradient for its own pack of `strip`, and the block stores one row of partial
// sums. The launch for strip 0 also overwrites d_y with d_x, so it must be the last.
template <typename T>
__global__ void __launch_bounds__(kThreads, 3) HeadNormBackward(BackwardArguments<T> a, int strip) {
  __shared__ StripStaging staging[2];
  const HeadTeams& teams = a.teams;
  const int width = teams.width, col = strip * kStrip + teams.column();
  const int64_t first_token = blockIdx.x * a.height;
  const int64_t left = teams.tokens - first_token;
  const int tokens = static_cast<int>(left < a.height ? left : a.height);

#pragma unroll 1
  for (int keys = 0; keys < 2; ++keys) {
    const int heads = keys != 0 ? teams.kv_heads : teams.heads;
    const Gain<T> gain = keys != 0 ? a.key_gain : a.query_gain;
    Pack d_gain = {};
    for (int first = 0; first < tokens * heads; first += teams.per_block()) {
      const int index = first + teams.team();
      const bool active = index < tokens * heads && col < width;
      const int64_t token = first_token + (active ? index / heads : 0);
      const int head = keys * teams.heads + index % heads;
      const int64_t start = (token * teams.all_heads() + head) * width;
      float inverse_rms = 0;
      Pack n = {}, g = {};
      if (active) {
        inverse_rms = a.statistics[token * teams.normed_heads() + head];
        n = Scaled(Load(a.qkv + start, col, width), inverse_rms);
        const Pack d_y = Load(a.gradient + start, col, width);
        d_gain = d_gain + Times(d_y, n);
        g = Times(d_y, gain.At(col, width));
      }
      if (strip == 0)
        WriteInputGradient(teams, active, a.qkv + start, gain, inverse_rms, n, g,
                           a.gradient + start);
    }

    float* partials = keys != 0 ? a.key_partials : a.query_partials;
    if (partials == nullptr) continue;
    const float total = AcrossWarps(teams.AcrossTeamsOfWarp(d_gain), staging[keys]);
    if (const int own = strip * kStrip + static_cast<int>(threadIdx.x); own < width)
      partials[int64_t{blockIdx.x} * width + own] = total;
  }
}

}  // namespace

void Launch(Queue& queue, const op::HeadNorm& op) {
  const HeadTeams teams(op);
  WithType(op.qkv.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, CeilDiv(teams.tokens * teams.all_heads(), teams.per_block()), HeadNorm<T>,
                 teams, As<T>(op.qkv), {As<T>(op.query_gain), op.gain_offset},
                 {As<T>(op.key_gain), op.gain_offset}, op.epsilon, As<T>(op.y),
                 As<float>(op.statistics));
  });
}

void Launch(Queue& queue, const op::HeadNormBackward& op, Tensor partials) {
  const op::HeadNorm& forward = op.forward;
  const HeadTeams teams(forward);
  const int64_t height = CeilDiv(teams.tokens, HeadNormBandsOf(teams.tokens));
  const int64_t bands = CeilDiv(teams.tokens, height);
  const Tensor query_partials = partials.Rows(0, bands), key_partials = partials.Rows(bands, bands);
  const int64_t strips = op.d_query_gain || op.d_key_gain ? CeilDiv(teams.width, kStrip) : 1;
  WithType(forward.qkv.dtype(), [&]<typename T>(T) {
    const BackwardArguments<T> arguments = {
        .teams = teams,
        .height = height,
        .qkv = As<T>(forward.qkv),
        .query_gain = {As<T>(forward.query_gain), forward.gain_offset},
        .key_gain = {As<T>(forward.key_gain), forward.gain_offset},
        .statistics = As<float>(forward.statistics),
        .gradient = As<T>(op.gradient),
        .query_partials = op.d_query_gain ? As<float>(query_partials) : nullptr,
        .key_partials = op.d_key_gain ? As<float>(key_partials) : nullptr};
    for (int strip = static_cast<int>(strips) - 1; strip >= 0; --strip)
      LaunchBlocks(queue, bands, HeadNormBackward<T>, arguments, strip);
  });
  LaunchAddPartials(queue, query_partials, op.write, op.d_query_gain, op.d_key_gain);
}

}  // namespace lockstep::cuda
