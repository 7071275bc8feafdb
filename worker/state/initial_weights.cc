#include "worker/state/initial_weights.h"

#include <optional>

#include "base/status_macros.h"
#include "checkpoint/adapter_weights.h"
#include "checkpoint/model_weights.h"
#include "kernels/cpu/team.h"
#include "models/random_weights.h"

namespace lockstep {

absl::StatusOr<TensorSource> InitialWeights(const v1::ResolvedJob& job, int threads) {
  ASSIGN_OR_RETURN(std::optional<TensorStore> base, OpenInitialWeights(job));
  ASSIGN_OR_RETURN(std::optional<TensorStore> adapter, OpenInitialAdapter(job));
  // One thread draws about 40 million a second, which would leave a GPU waiting for minutes.
  return [base = std::move(base), adapter = std::move(adapter), seed = job.spec().seed(),
          team = cpu::Team(threads, /*workspace=*/Tensor())](
             const Parameter& parameter, const Box& box, float* out, int64_t stride) {
    if (const std::optional<TensorStore>& store = parameter.of_adapter ? adapter : base)
      return store->Read(parameter.name, box, out, stride);
    const RandomWeights random(seed, parameter);
    team.ForEachRow({out, DType::kF32, box.rows.count, box.cols.count},
                    [&](int64_t row) { random.DrawRow(box, row, out + row * stride); });
    return absl::OkStatus();
  };
}

}  // namespace lockstep
