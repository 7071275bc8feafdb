// The weights in a Hugging Face model folder.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/tensor_store.h"
#include "proto/job.pb.h"

namespace lockstep {

// Returns the folder's weight files: model.safetensors, or those that its index names, or else
// every safetensors file. An empty result means that training starts from random weights, so a
// folder whose weights are in some other format is refused.
absl::StatusOr<std::vector<std::filesystem::path>> FindWeightFiles(
    const std::filesystem::path& folder);

// Checks that the files hold exactly the model's tensors, and names them as the parameter table
// does.
absl::StatusOr<TensorStore> OpenModelWeights(std::span<const std::filesystem::path> files,
                                             const v1::ModelConfig& model);

// Opens the weights that a run began with, unless they were random. It fails if they have changed.
absl::StatusOr<std::optional<TensorStore>> OpenInitialWeights(const v1::ResolvedJob& job);

// Reads every weight. Refuses a tied head that differs from the embedding, and adds a notice of the
// first value that the job's precision cannot hold.
absl::Status CheckWeightValues(const TensorStore& store, const std::filesystem::path& folder,
                               v1::ResolvedJob& job);

}  // namespace lockstep
