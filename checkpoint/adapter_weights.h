// The weights in an adapter's folder, as peft saves them.
#pragma once

#include <filesystem>
#include <optional>

#include "absl/status/statusor.h"
#include "checkpoint/tensor_store.h"
#include "proto/job.pb.h"

namespace lockstep {

inline constexpr char kAdapterConfigName[] = "adapter_config.json";
inline constexpr char kAdapterWeightsName[] = "adapter_model.safetensors";
inline constexpr char kAdapterTensorPrefix[] = "base_model.model.";

// Ends an error about an adapter that peft can load and Lockstep cannot.
inline constexpr char kMergeWithPeft[] =
    ". Merge the adapter with peft's merge_and_unload(), save the result, and name that in "
    "model.from.";

// Checks that the file holds exactly the tensors of the model's adapter, and names them as the
// parameter table does.
absl::StatusOr<TensorStore> OpenAdapterWeights(const std::filesystem::path& file,
                                               const v1::ModelConfig& model);

// Opens the adapter that a run began with, if it began with one. It fails if that has changed.
absl::StatusOr<std::optional<TensorStore>> OpenInitialAdapter(const v1::ResolvedJob& job);

}  // namespace lockstep
