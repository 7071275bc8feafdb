#include "tokenizer/companions.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "storage/file.h"
#include "storage/local_storage.h"

namespace lockstep {

namespace fs = std::filesystem;

constexpr int64_t kMaxCompanionBytes = 256 << 20;

absl::Status CopyCompanions(const v1::ResolvedJob& job, const fs::path&, const fs::path& out,
                            bool replace) {
  const fs::path model = job.spec().model().from();
  const absl::Status listed = LocalFileSystem().List(model).status();
  if (ClassOf(listed) == ErrorClass::kJob) {
    Log(absl::StrCat("warning: ", model.string(),
                     " has gone. If it had a tokenizer, copy that yourself."));
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(listed);
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "tokenizer.model",
                           "special_tokens_map.json", "added_tokens.json", "vocab.json",
                           "merges.txt", "chat_template.jinja", "generation_config.json"}) {
    ASSIGN_OR_RETURN(const bool exists, LocalStorage().Exists(model / name));
    if (exists) {
      ASSIGN_OR_RETURN(const std::string contents, ReadFile(model / name, kMaxCompanionBytes));
      RETURN_IF_ERROR(WriteFileAtomically(out / name, contents));
    } else if (replace) {
      RETURN_IF_ERROR(LocalStorage().Remove(out / name));
    }
  }
  return absl::OkStatus();
}

void StopAtTrainedEnd(const v1::ResolvedJob& job, nlohmann::json& config) {
  nlohmann::json named = config.value("eos_token_id", nlohmann::json());
  if (!named.is_array())
    named = named.is_null() ? nlohmann::json::array() : nlohmann::json::array({named});
  const auto is_named = [&](const nlohmann::json& token) {
    return std::ranges::count(named, token) > 0;
  };
  if (std::ranges::all_of(job.end_tokens(), is_named)) return;
  nlohmann::json ends = job.end_tokens();
  for (const nlohmann::json& token : named) {
    if (std::ranges::count(ends, token) == 0) ends.push_back(token);
  }
  config["eos_token_id"] = ends;
}

}  // namespace lockstep
