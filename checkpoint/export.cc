#include "checkpoint/export.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/str_format.h"
#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "checkpoint/manifest.h"
#include "models/family.h"
#include "models/parameter_table.h"
#include "storage/file.h"
#include "storage/local_storage.h"
#include "tokenizer/companions.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr char kIndexName[] = "model.safetensors.index.json";

// Writes one safetensors file a few rows at a time, so memory does not grow with the model.
absl::Status WriteFile(const TensorStore& store, const std::vector<Parameter>& parameters,
                       std::string_view dtype, const fs::path& path) {
  std::vector<safetensors::Entry> entries;
  entries.reserve(parameters.size());
  for (const Parameter& parameter : parameters)
    entries.push_back({parameter.name, std::string(dtype), parameter.shape});

  ASSIGN_OR_RETURN(const std::unique_ptr<ObjectWriter> file, LocalStorage().Create(path));
  RETURN_IF_ERROR(file->Append(safetensors::MakeHeader(entries)));
  std::vector<float> values;
  for (const Parameter& parameter : parameters) {
    bool finite = true;
    for (const Box& box : parameter.Chunks()) {
      values.resize(box.size());
      RETURN_IF_ERROR(
          store.Read(StoredName(kMasterRole, parameter.name), box, values.data(), box.cols.count));
      const std::string bytes = safetensors::Encode(dtype, values);
      RETURN_IF_ERROR(file->Append(bytes));
      safetensors::Decode(dtype, bytes, values);
      finite =
          finite && std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
    }
    if (!finite)
      Log(absl::StrCat("warning: ", parameter.name, " holds values that are not finite in ",
                       dtype));
  }
  return file->Commit();
}

// Writes the weights, with an index if they take several files. Returns the names of the files.
absl::StatusOr<std::set<std::string>> WriteWeights(const TensorStore& store,
                                                   const v1::ModelConfig& model,
                                                   const ExportOptions& options,
                                                   const fs::path& out) {
  std::vector<std::vector<Parameter>> files;
  int64_t total = 0, room = -1;
  for (Parameter& parameter : LogicalParameters(model)) {
    const int64_t bytes =
        parameter.whole().size() * safetensors::FloatBytes(options.type.safetensors);
    if (bytes > room) {
      files.emplace_back();
      room = options.file_bytes;
    }
    room -= bytes;
    total += bytes;
    files.back().push_back(std::move(parameter));
  }
  std::set<std::string> names;
  nlohmann::json index = {{"metadata", {{"total_size", total}}}};
  for (const std::vector<Parameter>& parameters : files) {
    const std::string name = files.size() == 1 ? "model.safetensors"
                                               : absl::StrFormat("model-%05d-of-%05d.safetensors",
                                                                 names.size() + 1, files.size());
    RETURN_IF_ERROR(WriteFile(store, parameters, options.type.safetensors, out / name));
    for (const Parameter& parameter : parameters) index["weight_map"][parameter.name] = name;
    names.insert(name);
  }
  if (files.size() == 1) return names;
  RETURN_IF_ERROR(WriteFileAtomically(out / kIndexName, index.dump(2) + "\n"));
  names.insert(kIndexName);
  return names;
}

bool IsWeightFile(const std::string& name) {
  return name == kIndexName || name == "model.safetensors" ||
         fnmatch("model-[0-9]*-of-[0-9]*[0-9].safetensors", name.c_str(), 0) == 0;
}

// Removes the weight files of an earlier model in `out`, which transformers might prefer to ours.
absl::Status RemoveOtherWeights(const fs::path& out, const std::set<std::string>& ours) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, LocalStorage().List(out));
  for (const std::string& name : names) {
    if (IsWeightFile(name) && !ours.contains(name))
      RETURN_IF_ERROR(LocalStorage().Remove(out / name));
  }
  return absl::OkStatus();
}

absl::Status WriteConfig(const v1::ResolvedJob& job, const fs::path& checkpoint,
                         std::string_view dtype, const fs::path& out) {
  const v1::ModelConfig& model = job.model();
  ASSIGN_OR_RETURN(nlohmann::json config,
                   ParseJsonObject(model.config_json(), checkpoint.string()));
  // Families that share a stored form differ in their class, so config.json has the last word.
  const Family* family = FindFamily(config.value("model_type", ""));
  config["architectures"] = {(family != nullptr ? family : FamilyOf(model))->transformers_class};
  // Version 5 of transformers renamed torch_dtype to dtype.
  config["dtype"] = config["torch_dtype"] = dtype;
  StopAtTrainedEnd(job, config);
  return WriteFileAtomically(out / "config.json", config.dump(2) + "\n");
}

}  // namespace

absl::StatusOr<bool> HoldsModel(const fs::path& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, LocalStorage().List(folder));
  return std::ranges::any_of(
      names, [](const std::string& name) { return name == "config.json" || IsWeightFile(name); });
}

absl::Status ExportCheckpoint(Storage& storage, const fs::path& folder,
                              const v1::Manifest& manifest, const fs::path& out,
                              const ExportOptions& options) {
  if (FamilyOf(manifest.job().model()) == nullptr) {
    return BadInput(folder.string(), ": holds a model of the family ",
                    manifest.job().model().family_name(),
                    ", which this Lockstep does not have. Use a newer one.");
  }
  ASSIGN_OR_RETURN(const TensorStore store, OpenShards(storage, folder, manifest));
  if (absl::Status created = CreateFolders(out); !created.ok()) {
    if (ClassOf(created) == ErrorClass::kPassing) return created;
    return BadInput(created.message(), ". Name another folder.");
  }
  const v1::ResolvedJob& job = manifest.job();
  ASSIGN_OR_RETURN(const bool replace, HoldsModel(out));
  ASSIGN_OR_RETURN(const std::set<std::string> names,
                   WriteWeights(store, job.model(), options, out));
  RETURN_IF_ERROR(RemoveOtherWeights(out, names));
  RETURN_IF_ERROR(CopyCompanions(job, options.run, out, replace));
  return WriteConfig(job, folder, options.type.torch, out);
}

}  // namespace lockstep
