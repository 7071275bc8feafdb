// The checkpoint format: safetensors shards, and a manifest that is written last.
// docs/formats.md describes it.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/names.h"
#include "checkpoint/tensor_store.h"
#include "job/layout.h"
#include "proto/record.pb.h"

namespace lockstep {

inline constexpr int kCheckpointFormatVersion = 1;

// The three fp32 tensors that are stored for each parameter.
inline constexpr std::string_view kMasterRole = "master";
inline constexpr std::string_view kFirstMomentRole = "m";
inline constexpr std::string_view kSecondMomentRole = "v";

// "master/transformer.wte.weight"
std::string StoredName(std::string_view role, std::string_view parameter);

// The name in a shard of the piece that is `box` of that tensor: "master/lm_head.weight@130,0".
std::string PieceName(std::string_view role, std::string_view parameter, const Box& box);

// Makes the folder a checkpoint. Its shards must already be durable.
absl::Status WriteManifest(const std::filesystem::path& folder, v1::Manifest manifest);

absl::StatusOr<v1::Manifest> ReadManifest(const std::filesystem::path& folder);

// Also reads the shards through, and names the first that is not as the manifest says. Several
// readers may share that work: each takes its turns.
absl::StatusOr<v1::Manifest> ReadWholeCheckpoint(const std::filesystem::path& folder,
                                                 Axis reader = {});

// The checkpoint's tensors, under their StoredName.
absl::StatusOr<TensorStore> OpenShards(const std::filesystem::path& folder,
                                       const v1::Manifest& manifest);

}  // namespace lockstep
