#include "job/job_file.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/status_macros.h"
#include "job/job_rules.h"
#include "storage/file.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxJobFileBytes = 1 << 20;

using Paths = google::protobuf::RepeatedPtrField<std::string>;
using Entries = google::protobuf::RepeatedPtrField<v1::DataEntry>;

std::vector<v1::DataEntry> EntriesOf(const Paths& paths, const Entries& written) {
  std::vector<v1::DataEntry> entries(written.begin(), written.end());
  if (written.empty()) {
    for (const std::string& path : paths) entries.emplace_back().add_path(path);
  }
  for (v1::DataEntry& entry : entries) {
    if (entry.name().empty()) entry.set_name(entry.path(0));
  }
  return entries;
}

// An override of one of `steps` and `epochs` replaces the other.
absl::Status Override(const std::string& assignment, JobFile& job) {
  const std::string key = absl::AsciiStrToLower(assignment.substr(0, assignment.find('=')));
  RETURN_IF_ERROR(MergeOverride(assignment, job.spec, job.places));
  if (key == "steps") job.spec.clear_epochs();
  if (key == "epochs" && job.spec.has_epochs()) job.spec.clear_steps();
  return absl::OkStatus();
}

absl::Status ListPaths(const Places& places, std::string_view key, const Entries& entries,
                       Paths& paths) {
  for (int i = 0; i < entries.size(); ++i) {
    if (entries[i].path().empty())
      return places.Refuse(absl::StrCat(key, "[", i, "]"), "has no path. Write {path: FILE}.");
    paths.MergeFrom(entries[i].path());
  }
  return absl::OkStatus();
}

// Fills the plain lists from the entries. data.weights, if it is set, replaces their weights.
absl::Status SpreadEntries(const Places& places, v1::DataSpec& data) {
  RETURN_IF_ERROR(ListPaths(places, "data.train", data.train_entries(), *data.mutable_train()));
  RETURN_IF_ERROR(
      ListPaths(places, "data.validation", data.validation_entries(), *data.mutable_validation()));
  if (std::ranges::any_of(data.validation_entries(), &v1::DataEntry::has_weight))
    return places.Refuse(
        "data.validation",
        "has a weight, but each of its sources gets a loss of its own. Remove the weight.");
  const std::vector<v1::DataEntry> entries = TrainEntries(data);
  if (data.weights().empty() && std::ranges::any_of(entries, &v1::DataEntry::has_weight)) {
    for (const v1::DataEntry& entry : entries) {
      if (!entry.has_weight())
        return places.Refuse("data.train", "gives no weight to ", entry.name(),
                             ". Give one to every entry, or to none.");
      data.add_weights(entry.weight());
    }
  }
  if (data.weights().empty() || data.weights_size() == std::ssize(entries)) return absl::OkStatus();
  return places.Refuse("data.weights", "has ", data.weights_size(), " weights, and data.train has ",
                       entries.size(), " entries. Give one for each.");
}

}  // namespace

absl::StatusOr<JobFile> LoadJobFile(const std::filesystem::path& path,
                                    std::span<const std::string> overrides) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxJobFileBytes));
  JobFile job = {DefaultJobSpec(), Places(path), std::filesystem::absolute(path).parent_path()};
  const auto merge = [&] {
    RETURN_IF_ERROR(MergeYaml(text, path, job.spec, job.places));
    for (const std::string& assignment : overrides) RETURN_IF_ERROR(Override(assignment, job));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(merge());
  if (IsExternal(job.spec)) {
    job.spec = DefaultExternalSpec();
    RETURN_IF_ERROR(merge());
    job.spec.mutable_parallel()->set_data(job.spec.workers());
    RETURN_IF_ERROR(CheckJobRules(job.spec, job.places));
    return job;
  }
  if (job.spec.has_epochs() && job.spec.steps() != 0)
    return job.places.Refuse("epochs", "is in place of steps, which is set too. Keep one.");
  RETURN_IF_ERROR(SpreadEntries(job.places, *job.spec.mutable_data()));
  RETURN_IF_ERROR(CheckJobRules(job.spec, job.places));
  return job;
}

std::vector<v1::DataEntry> TrainEntries(const v1::DataSpec& data) {
  return EntriesOf(data.train(), data.train_entries());
}

std::vector<v1::DataEntry> ValidationEntries(const v1::DataSpec& data) {
  return EntriesOf(data.validation(), data.validation_entries());
}

}  // namespace lockstep
