#include "checkpoint/trained_weights.h"

#include <algorithm>

#include "base/error.h"
#include "base/status_macros.h"
#include "checkpoint/manifest.h"
#include "checkpoint/model_weights.h"
#include "models/family.h"
#include "models/random_weights.h"
#include "storage/fingerprint.h"

namespace lockstep {

absl::StatusOr<TrainedWeights> TrainedWeights::Open(const TensorStore& checkpoint,
                                                    const v1::ResolvedJob& job) {
  TrainedWeights weights(checkpoint, job.spec().seed());
  if (!job.model().has_adapter()) return weights;
  for (const v1::Fingerprint& file : job.weight_files()) {
    const absl::Status opened = OpenUnchanged(file).status();
    if (ClassOf(opened) != ErrorClass::kJob) continue;
    return BadInput(
        file.path(), ": has gone or changed since the run began, and the adapter must be ",
        "merged into its weights. Restore it, or export the adapter alone with --adapter.");
  }
  ASSIGN_OR_RETURN(weights.base_, OpenInitialWeights(job));
  Architecture model = ArchitectureOf(job.model());
  for (const LinearConfig* linear : model.LinearLayers()) {
    for (const auto& [layer, adapter] : linear->adapters)
      weights.adapted_[layer + ".weight"] = {layer, adapter, linear->format};
  }
  return weights;
}

absl::Status TrainedWeights::Read(const Parameter& parameter, const Box& box,
                                  std::span<float> out) const {
  const int64_t cols = box.cols.count;
  if (adapted_.empty())
    return checkpoint_->Read(StoredName(kMasterRole, parameter.name), box, out.data(), cols);
  if (base_) {
    RETURN_IF_ERROR(base_->Read(parameter.name, box, out.data(), cols));
  } else {
    const RandomWeights random(seed_, parameter);
    for (int64_t row = 0; row < box.rows.count; ++row) random.DrawRow(box, row, &out[row * cols]);
  }
  const auto adapted = adapted_.find(parameter.name);
  return adapted == adapted_.end() ? absl::OkStatus() : AddAdapter(adapted->second, box, out);
}

absl::StatusOr<std::vector<float>> TrainedWeights::ReadFactor(const std::string& name,
                                                              const Box& box,
                                                              bool transpose) const {
  const int64_t rows = box.rows.count, cols = box.cols.count;
  std::vector<float> values(box.size());
  RETURN_IF_ERROR(checkpoint_->Read(StoredName(kMasterRole, name), box, values.data(), cols));
  if (!transpose) return values;
  std::vector<float> transposed(box.size());
  for (int64_t i = 0; i < box.size(); ++i) transposed[i % cols * rows + i / cols] = values[i];
  return transposed;
}

// An [out, in] weight gains B A, and an [in, out] weight gains A' B'.
absl::Status TrainedWeights::AddAdapter(const Adapted& adapted, const Box& box,
                                        std::span<float> weights) const {
  const bool in_out = adapted.format == LinearConfig::kConv1D;
  const int64_t rank = adapted.adapter.rank, cols = box.cols.count;
  const Range inputs = in_out ? box.rows : box.cols, outputs = in_out ? box.cols : box.rows;
  ASSIGN_OR_RETURN(const std::vector<float> a,
                   ReadFactor(AdapterConfig::NameOfA(adapted.layer), {{0, rank}, inputs}, in_out));
  ASSIGN_OR_RETURN(const std::vector<float> b,
                   ReadFactor(AdapterConfig::NameOfB(adapted.layer), {outputs, {0, rank}}, in_out));
  const std::vector<float>& left = in_out ? a : b;
  const std::vector<float>& right = in_out ? b : a;
  std::vector<double> sums(cols);
  for (int64_t row = 0; row < box.rows.count; ++row) {
    std::ranges::fill(sums, 0);
    for (int64_t k = 0; k < rank; ++k) {
      const double factor = left[row * rank + k];
      for (int64_t col = 0; col < cols; ++col) sums[col] += factor * right[k * cols + col];
    }
    for (int64_t col = 0; col < cols; ++col) {
      float& weight = weights[row * cols + col];
      weight = static_cast<float>(weight + adapted.adapter.scale * sums[col]);
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
