// The files of a model folder that are neither its weights nor its config.json.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/job.pb.h"

namespace lockstep {

inline constexpr int64_t kMostCompanionBytes = 256 << 20;

// Returns one of a folder's tokenizer files, if it has any. A broken link counts.
std::optional<std::filesystem::path> FindTokenizer(const std::filesystem::path& folder);

// These return paths within the folder, in order: of the tokenizer with its templates, and of the
// other files that inference reads.
std::vector<std::string> ListTokenizerFiles(const std::filesystem::path& folder);
std::vector<std::string> ListInferenceFiles(const std::filesystem::path& folder);

// Fingerprints both kinds. `folder` is the tokenizer's, or empty. `earlier` may spare the digest.
absl::StatusOr<v1::TokenizerFiles> InspectTokenizer(const std::filesystem::path& folder,
                                                    const std::filesystem::path& model,
                                                    const v1::TokenizerFiles& earlier);

// Returns what identifies the tokens of a tokenizer.json, however it is laid out, or nothing if the
// text is no tokenizer. `lockstep prepare` computes the same.
std::string DigestOfTokenizer(std::string_view text);

}  // namespace lockstep
