#include "data/preparation.h"

#include "base/error.h"
#include "base/json.h"
#include "base/status_macros.h"
#include "storage/file.h"

namespace lockstep {

absl::StatusOr<DatasetNotes> ReadDatasetNotes(const std::filesystem::path& meta, int64_t tokens) {
  constexpr int64_t kMostBytes = 1 << 20;
  constexpr char kRemedy[] = ". Prepare the dataset again, or remove this file.";
  const std::string path = meta;
  ASSIGN_OR_RETURN(const std::string text, ReadFile(meta, kMostBytes));
  ASSIGN_OR_RETURN(const nlohmann::json json, ParseJsonObject(text, path));
  DatasetNotes notes;
  try {
    if (json.at("version") != 1) return BadInput(path, ": is not of version 1", kRemedy);
    if (json.at("tokens") != tokens)
      return BadInput(path, ": describes another dataset than the ", tokens, " tokens beside it",
                      kRemedy);
    notes.tokenizer_tokens = json.at("tokenizer_tokens");
    notes.preparation.set_has_prompts(json.at("has_prompts"));
    notes.preparation.set_tokenizer(json.at("tokenizer").get<std::string>());
    for (const int32_t token : json.at("end_tokens")) notes.preparation.add_end_tokens(token);
    for (const nlohmann::json& one : json.at("inputs")) {
      v1::Preparation::Input& input = *notes.preparation.add_inputs();
      input.set_path(one.at("path").get<std::string>());
      input.set_sha256(one.at("sha256").get<std::string>());
    }
  } catch (const nlohmann::json::exception&) {
    return BadInput(path, ": is not as `lockstep prepare` writes it", kRemedy);
  }
  return notes;
}

bool IsCachedDataset(const v1::Fingerprint& file) {
  const std::string name = std::filesystem::path(file.path()).stem();
  return !file.preparation().inputs().empty() && name.size() == 16 &&
         name.find_first_not_of("0123456789abcdef") == std::string::npos;
}

std::string ShownName(const v1::Fingerprint& file) {
  if (!IsCachedDataset(file)) return file.path();
  const auto& inputs = file.preparation().inputs();
  return inputs[0].path() + (inputs.size() > 1 ? " with the files after it" : "");
}

}  // namespace lockstep
