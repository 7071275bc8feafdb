#include "tokenizer/companions.h"

#include <algorithm>
#include <optional>

#include "absl/crc/crc32c.h"
#include "base/error.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "storage/file.h"
#include "storage/local_storage.h"
#include "tokenizer/tokenizer_files.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr char kGenerationConfig[] = "generation_config.json";

fs::path CopiesIn(const fs::path& run) { return run.empty() ? run : run / "tokenizer"; }

// Returns the file from the first of the folders in which it is as it was.
absl::StatusOr<std::optional<std::string>> FindUnchanged(const v1::Fingerprint& file,
                                                         std::initializer_list<fs::path> folders) {
  for (const fs::path& folder : folders) {
    if (folder.empty()) continue;
    absl::StatusOr<std::string> contents = ReadFile(folder / file.path(), kMostCompanionBytes);
    if (ClassOf(contents.status()) == ErrorClass::kPassing) return contents.status();
    if (contents.ok() && std::ssize(*contents) == file.bytes() &&
        static_cast<uint32_t>(absl::ComputeCrc32c(*contents)) == file.crc32c())
      return *std::move(contents);
  }
  return std::nullopt;
}

absl::Status WriteWithFolder(const fs::path& path, std::string_view contents) {
  RETURN_IF_ERROR(CreateFolders(path.parent_path()));
  return WriteFileAtomically(path, contents);
}

// A run that began with no tokenizer, or before runs kept one, takes what the model's folder has
// now.
absl::StatusOr<std::optional<v1::TokenizerFiles>> CompanionsOf(const v1::ResolvedJob& job) {
  if (!job.tokenizer().folder().empty() || !job.spec().data().tokenizer().empty())
    return job.tokenizer();
  const fs::path model = job.spec().model().from();
  const absl::Status listed = LocalFileSystem().List(model).status();
  if (ClassOf(listed) == ErrorClass::kJob) {
    Log(absl::StrCat("warning: ", model.string(),
                     " has gone. If it had a tokenizer, copy that yourself."));
    return std::nullopt;
  }
  RETURN_IF_ERROR(listed);
  return InspectTokenizer(model, model, {});
}

std::string WithTrainedEnd(const v1::ResolvedJob& job, const std::string& generation_config) {
  const absl::StatusOr<nlohmann::json> original =
      ParseJsonObject(generation_config, kGenerationConfig);
  if (!original.ok()) return generation_config;
  nlohmann::json config = *original;
  StopAtTrainedEnd(job, config);
  return config == *original ? generation_config : config.dump(2) + "\n";
}

}  // namespace

absl::Status KeepCompanions(const v1::ResolvedJob& job, const fs::path& run,
                            const fs::path& parent) {
  for (const v1::Fingerprint& file : job.tokenizer().files()) {
    ASSIGN_OR_RETURN(std::optional<std::string> contents, FindUnchanged(file, {CopiesIn(run)}));
    if (contents) continue;
    ASSIGN_OR_RETURN(contents, FindUnchanged(file, {CopiesIn(parent), job.tokenizer().folder(),
                                                    job.spec().model().from()}));
    if (contents) RETURN_IF_ERROR(WriteWithFolder(CopiesIn(run) / file.path(), *contents));
  }
  return absl::OkStatus();
}

absl::Status CopyCompanions(const v1::ResolvedJob& job, const fs::path& run, const fs::path& out,
                            bool replace) {
  ASSIGN_OR_RETURN(const std::optional<v1::TokenizerFiles> known, CompanionsOf(job));
  if (!known) return absl::OkStatus();
  const v1::TokenizerFiles& all = *known;
  for (const v1::Fingerprint& file : all.files()) {
    ASSIGN_OR_RETURN(const std::optional<std::string> contents,
                     FindUnchanged(file, {CopiesIn(run), all.folder(), job.spec().model().from()}));
    if (contents) {
      RETURN_IF_ERROR(WriteWithFolder(out / file.path(), file.path() == kGenerationConfig
                                                             ? WithTrainedEnd(job, *contents)
                                                             : *contents));
    } else {
      Log(absl::StrCat("warning: ", (fs::path(all.folder()) / file.path()).string(),
                       " has gone or has changed since the run began, and is left out. Export from "
                       "the run folder, which has a copy, or add the original yourself."));
    }
  }
  std::error_code ignored;
  if (!replace || fs::equivalent(out, job.spec().model().from(), ignored)) return absl::OkStatus();
  for (const std::vector<std::string>& names : {ListTokenizerFiles(out), ListInferenceFiles(out)}) {
    for (const std::string& name : names) {
      if (std::ranges::count(all.files(), name, &v1::Fingerprint::path) == 0)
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
