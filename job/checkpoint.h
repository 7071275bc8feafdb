// The checkpoint format: safetensors shards, and a manifest that is written last.
// docs/formats.md describes it.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "job/tensor_store.h"
#include "proto/record.pb.h"

namespace lockstep {

inline constexpr int kCheckpointFormatVersion = 1;
inline constexpr char kManifestName[] = "manifest.json";

// The three fp32 tensors that are stored for each parameter.
inline constexpr std::string_view kMasterRole = "master";
inline constexpr std::string_view kFirstMomentRole = "m";
inline constexpr std::string_view kSecondMomentRole = "v";

// "master/transformer.wte.weight"
std::string StoredName(std::string_view role, std::string_view parameter);

// The name in a shard of the piece that is `box` of that tensor: "master/lm_head.weight@130,0".
std::string PieceName(std::string_view role, std::string_view parameter, const Box& box);

// With the run and the generation in its name, no other writer can reach a checkpoint's files.
std::string CheckpointFolderName(int64_t step, std::string_view run_id, uint64_t generation);

// Makes the folder a checkpoint. Its shards must already be durable.
absl::Status WriteManifest(const std::filesystem::path& folder, v1::Manifest manifest);

absl::StatusOr<v1::Manifest> ReadManifest(const std::filesystem::path& folder);

// Reads every shard through, and names the first that is not as the manifest says.
absl::Status VerifyShards(const std::filesystem::path& folder, const v1::Manifest& manifest);

// The checkpoint's tensors, under their StoredName.
absl::StatusOr<TensorStore> OpenShards(const std::filesystem::path& folder,
                                       const v1::Manifest& manifest);

}  // namespace lockstep
