#include "worker/state/initial_weights.h"

#include <cmath>
#include <numbers>

#include "base/random.h"
#include "base/status_macros.h"
#include "checkpoint/model_weights.h"
#include "kernels/cpu/team.h"
#include "storage/fingerprint.h"

namespace lockstep {
namespace {

// Box and Muller's method, on two uniform values of 24 bits.
float Normal(uint64_t bits) {
  const float radius = static_cast<float>((bits >> 40) + 1) * 0x1p-24F;
  const float turn = static_cast<float>(bits & 0xFFFFFF) * 0x1p-24F;
  return std::sqrt(-2 * std::log(radius)) * std::cos(2 * std::numbers::pi_v<float> * turn);
}

// One thread makes about 40 million a second, which would leave a GPU waiting for minutes.
TensorSource RandomWeights(uint64_t seed, int threads) {
  return [seed, team = cpu::Team(threads, /*workspace=*/Tensor())](
             const Parameter& parameter, const Box& box, float* out, int64_t stride) {
    const RandomKey key = RandomKey(seed).For("weights").For(parameter.name);
    team.ForEachRow({out, DType::kF32, box.rows.count, box.cols.count}, [&](int64_t row) {
      const int64_t first = (box.rows.first + row) * parameter.shape.back() + box.cols.first;
      for (int64_t col = 0; col < box.cols.count; ++col) {
        out[row * stride + col] = static_cast<float>(
            parameter.mean + parameter.deviation * Normal(key.Bits(first + col)));
      }
    });
    return absl::OkStatus();
  };
}

}  // namespace

absl::StatusOr<TensorSource> InitialWeights(const v1::ResolvedJob& job, int threads) {
  if (job.weight_files().empty()) return RandomWeights(job.spec().seed(), threads);
  std::vector<std::filesystem::path> files;
  for (const v1::Fingerprint& file : job.weight_files()) {
    RETURN_IF_ERROR(OpenUnchanged(file).status());
    files.emplace_back(file.path());
  }
  ASSIGN_OR_RETURN(TensorStore store, OpenModelWeights(files, job.model()));
  return [store = std::move(store)](const Parameter& parameter, const Box& box, float* out,
                                    int64_t stride) {
    return store.Read(parameter.name, box, out, stride);
  };
}

}  // namespace lockstep
