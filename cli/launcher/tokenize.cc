#include "cli/launcher/tokenize.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/exit_code.h"
#include "base/json.h"
#include "base/random.h"
#include "base/status_macros.h"
#include "cli/launcher/new_folders.h"
#include "cli/launcher/python.h"
#include "data/token_files.h"
#include "job/blend_weights.h"
#include "job/job_paths.h"
#include "job/resolve.h"
#include "storage/file.h"
#include "tokenizer/tokenizer_files.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

using Paths = std::vector<std::string>;

bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

// The first release's tokens may differ from today's, so their datasets never share a name.
enum class Edition : uint8_t { kFirstRelease = 0, kWithMeta = 1 };

// Names a dataset by the contents of its sources, so that a resumed run finds the one it had.
absl::StatusOr<std::string> DatasetName(const std::vector<std::string>& files, Edition edition) {
  RandomKey key(static_cast<uint64_t>(edition));
  for (const std::string& path : files) {
    ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
    ASSIGN_OR_RETURN(const uint32_t crc32c, Crc32cOf(file));
    key = key.For(file.size()).For(crc32c).For(file.path().extension().native());
  }
  return absl::StrFormat("%016x", key.Bits(0));
}

// The datasets in a run's cache.
class Cache {
 public:
  // `tokenizer` is its folder, or empty.
  Cache(fs::path folder, fs::path tokenizer, fs::path model)
      : folder_(std::move(folder)), tokenizer_(std::move(tokenizer)), model_(std::move(model)) {}

  int exit_code() const { return exit_code_; }

  // Without a tokenizer, text stays as it is, and is read as bytes.
  bool Takes(const std::string& path) const {
    return !TokenFileOf(path) && (!tokenizer_.empty() || absl::EndsWithIgnoreCase(path, ".npy"));
  }

  // Returns the paths with datasets in the place of their inputs, and makes those that are missing.
  absl::StatusOr<Paths> Prepare(const Paths& paths) {
    Paths settings;
    for (const std::string& name : ListTokenizerFiles(tokenizer_))
      settings.push_back(tokenizer_ / name);
    for (const char* name : {"config.json", "generation_config.json"}) {  // They name end tokens.
      if (!tokenizer_.empty() && Exists(tokenizer_ / name)) settings.push_back(tokenizer_ / name);
    }
    return Replace(paths, settings, Edition::kWithMeta,
                   [&](const Paths& inputs, const std::string& prefix) -> absl::Status {
                     if (exit_code_ != kExitDone || Exists(prefix + ".bin"))
                       return absl::OkStatus();
                     ASSIGN_OR_RETURN(
                         exit_code_,
                         Tokenize(tokenizer_.empty() ? folder_ : tokenizer_, prefix, inputs));
                     return absl::OkStatus();
                   });
  }

  // The same, if the first release has made every dataset. Its run must go on with them.
  std::optional<Paths> FindReleased(const Paths& paths) const {
    const std::optional<fs::path> first = FindTokenizer(tokenizer_);
    if (!first || !Exists(folder_)) return std::nullopt;
    Paths settings;
    for (const fs::path& setting :
         {*first, model_ / "tokenizer_config.json", model_ / "config.json"}) {
      if (Exists(setting)) settings.push_back(setting);
    }
    const absl::StatusOr<Paths> found = Replace(
        paths, settings, Edition::kFirstRelease, [](const Paths&, const std::string& prefix) {
          return Exists(prefix + ".bin") ? absl::OkStatus() : absl::NotFoundError(prefix);
        });
    return found.ok() ? std::optional(*found) : std::nullopt;
  }

 private:
  // Inputs that follow each other become one dataset, which keeps the order of the data.
  absl::StatusOr<Paths> Replace(
      const Paths& paths, const Paths& settings, Edition edition,
      absl::FunctionRef<absl::Status(const Paths& inputs, const std::string& prefix)> provide)
      const {
    Paths datasets;
    for (auto next = paths.begin(); next != paths.end();) {
      if (!Takes(*next)) {
        datasets.push_back(*next++);
        continue;
      }
      const auto end =
          std::find_if(next, paths.end(), [&](const std::string& path) { return !Takes(path); });
      const Paths inputs(std::exchange(next, end), end);
      Paths sources = inputs;
      sources.insert(sources.end(), settings.begin(), settings.end());
      ASSIGN_OR_RETURN(const std::string name, DatasetName(sources, edition));
      RETURN_IF_ERROR(provide(inputs, folder_ / name));
      datasets.push_back(folder_ / (name + ".bin"));
    }
    return datasets;
  }

  const fs::path folder_, tokenizer_, model_;
  int exit_code_ = kExitDone;  // Of the module, which is not run again after it has failed.
};

// Returns the list's new value, or null if it needs none. `joined` entries are one source.
absl::StatusOr<nlohmann::json> PrepareList(const JobFile& file, std::string_view key,
                                           const std::vector<v1::DataEntry>& entries, bool joined,
                                           Cache& cache) {
  std::vector<Paths> by_entry;
  Paths all;
  for (const v1::DataEntry& entry : entries) {
    ASSIGN_OR_RETURN(by_entry.emplace_back(), ListDataFiles(file, key, entry.path()));
    all.insert(all.end(), by_entry.back().begin(), by_entry.back().end());
  }
  if (std::ranges::none_of(all, [&](const std::string& path) { return cache.Takes(path); }))
    return nlohmann::json();
  if (file.spec.data().weights().empty()) {
    if (const std::optional<Paths> released = cache.FindReleased(all))
      return nlohmann::json::array({{{"path", *released}}});
  }
  if (joined) by_entry = {all};
  nlohmann::json list = nlohmann::json::array();
  for (size_t i = 0; i < by_entry.size(); ++i) {
    ASSIGN_OR_RETURN(const Paths datasets, cache.Prepare(by_entry[i]));
    list.push_back({{"path", datasets}, {"name", entries[i].name()}});
    if (!joined && entries[i].has_weight()) list.back()["weight"] = entries[i].weight();
  }
  return list;
}

}  // namespace

absl::StatusOr<int> Tokenize(const fs::path& model, const std::string& prefix,
                             const std::vector<std::string>& inputs) {
  for (const std::string& input : inputs) RETURN_IF_ERROR(InputFile::Open(input).status());
  NewFolders folders;
  RETURN_IF_ERROR(folders.Create(fs::path(prefix).parent_path()));
  std::vector<std::string> arguments = {model, prefix};
  arguments.insert(arguments.end(), inputs.begin(), inputs.end());
  return RunPythonModule("lockstep.prepare", arguments);
}

absl::StatusOr<int> TokenizeForJob(const fs::path& job_file, const fs::path& cache,
                                   std::vector<std::string>& overrides) {
  ASSIGN_OR_RETURN(const v1::ResolvedJob shape, ResolveShape(job_file, overrides));
  ASSIGN_OR_RETURN(const JobFile file, LoadJobFile(job_file, overrides));
  ASSIGN_OR_RETURN(const fs::path tokenizer, TokenizerFolder(file));
  Cache datasets(fs::absolute(cache), tokenizer, shape.spec().model().from());
  const auto prepare = [&](const std::string& key, const std::vector<v1::DataEntry>& entries,
                           bool joined) -> absl::Status {
    ASSIGN_OR_RETURN(const nlohmann::json list, PrepareList(file, key, entries, joined, datasets));
    if (!list.is_null())
      overrides.push_back(key + "=" +
                          list.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
    return absl::OkStatus();
  };
  const v1::DataSpec& data = file.spec.data();
  const std::vector<v1::DataEntry> validation = ValidationEntries(data);
  RETURN_IF_ERROR(prepare("data.train", TrainEntries(data), /*joined=*/data.weights().empty()));
  RETURN_IF_ERROR(
      prepare("data.validation", validation, /*joined=*/std::ssize(validation) > kMostSources));
  return datasets.exit_code();
}

}  // namespace lockstep
