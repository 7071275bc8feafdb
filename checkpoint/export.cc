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
#include "checkpoint/adapter_weights.h"
#include "checkpoint/manifest.h"
#include "checkpoint/trained_weights.h"
#include "models/family.h"
#include "models/parameter_table.h"
#include "storage/file.h"
#include "storage/local_storage.h"
#include "tokenizer/companions.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr char kIndexName[] = "model.safetensors.index.json";

using BoxReader = absl::FunctionRef<absl::Status(const Parameter&, const Box&, std::span<float>)>;

// Writes one safetensors file a few rows at a time, so memory does not grow with the model.
absl::Status WriteFile(BoxReader read, const std::vector<Parameter>& parameters,
                       const std::string& name_prefix, std::string_view dtype,
                       const fs::path& path) {
  std::vector<safetensors::Entry> entries;
  entries.reserve(parameters.size());
  for (const Parameter& parameter : parameters)
    entries.push_back({name_prefix + parameter.name, std::string(dtype), parameter.shape});

  ASSIGN_OR_RETURN(const std::unique_ptr<ObjectWriter> file, LocalStorage().Create(path));
  RETURN_IF_ERROR(file->Append(safetensors::MakeHeader(entries)));
  std::vector<float> values;
  for (const Parameter& parameter : parameters) {
    bool finite = true;
    for (const Box& box : parameter.Chunks()) {
      values.resize(box.size());
      RETURN_IF_ERROR(read(parameter, box, values));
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
absl::StatusOr<std::set<std::string>> WriteWeights(const TrainedWeights& weights,
                                                   const v1::ModelConfig& model,
                                                   const ExportOptions& options,
                                                   const fs::path& out) {
  std::vector<std::vector<Parameter>> files;
  int64_t total = 0, room = -1;
  for (Parameter& parameter : BaseParameters(model)) {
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
  const auto read = [&](const Parameter& parameter, const Box& box, std::span<float> values) {
    return weights.Read(parameter, box, values);
  };
  std::set<std::string> names;
  nlohmann::json index = {{"metadata", {{"total_size", total}}}};
  for (const std::vector<Parameter>& parameters : files) {
    const std::string name = files.size() == 1 ? "model.safetensors"
                                               : absl::StrFormat("model-%05d-of-%05d.safetensors",
                                                                 names.size() + 1, files.size());
    RETURN_IF_ERROR(WriteFile(read, parameters, "", options.type.safetensors, out / name));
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

bool IsAdapterFile(const std::string& name) {
  return name == kAdapterConfigName || name == kAdapterWeightsName || name == "adapter_model.bin";
}

// Removes the weight files of an earlier model in `out`, which transformers might prefer to ours,
// and any adapter, which it would put on top of ours.
absl::Status RemoveOtherWeights(const fs::path& out, const std::set<std::string>& ours) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, LocalStorage().List(out));
  for (const std::string& name : names) {
    if ((IsWeightFile(name) || IsAdapterFile(name)) && !ours.contains(name))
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

absl::Status CreateOutput(const fs::path& out) {
  absl::Status created = CreateFolders(out);
  if (created.ok() || ClassOf(created) == ErrorClass::kPassing) return created;
  return BadInput(created.message(), ". Name another folder.");
}

absl::Status WriteModel(const TensorStore& store, const v1::ResolvedJob& job,
                        const fs::path& checkpoint, const fs::path& out,
                        const ExportOptions& options) {
  std::error_code ignored;
  if (job.model().has_adapter() && fs::equivalent(out, job.spec().model().from(), ignored)) {
    return BadInput(out.string(),
                    ": is the run's model.from, whose weights its checkpoints leave out. ",
                    "Name another folder.");
  }
  ASSIGN_OR_RETURN(const TrainedWeights weights, TrainedWeights::Open(store, job));
  RETURN_IF_ERROR(CreateOutput(out));
  ASSIGN_OR_RETURN(const bool had_model, HoldsModel(out));
  ASSIGN_OR_RETURN(const bool had_adapter, HoldsAdapter(out));
  ASSIGN_OR_RETURN(const std::set<std::string> names,
                   WriteWeights(weights, job.model(), options, out));
  RETURN_IF_ERROR(CopyCompanions(job, options.run, out, /*replace=*/had_model || had_adapter));
  RETURN_IF_ERROR(RemoveOtherWeights(out, names));
  return WriteConfig(job, checkpoint, options.type.torch, out);
}

absl::Status WriteAdapter(const TensorStore& store, const v1::ResolvedJob& job,
                          const fs::path& checkpoint, const fs::path& out,
                          const ExportOptions& options) {
  if (!job.model().has_adapter()) {
    return BadInput(checkpoint.string(), ": is of a run without `lora`, so it has no adapter. ",
                    "Leave out --adapter.");
  }
  ASSIGN_OR_RETURN(const bool has_model, HoldsModel(out));
  if (has_model) {
    return BadInput(out.string(),
                    ": holds a model, and transformers would put the adapter on top of it ",
                    "at every load. Name another folder.");
  }
  ASSIGN_OR_RETURN(nlohmann::json config,
                   ParseJsonObject(job.model().adapter().config_json(), checkpoint.string()));
  config["base_model_name_or_path"] = job.spec().model().from();
  RETURN_IF_ERROR(CreateOutput(out));
  ASSIGN_OR_RETURN(const bool replace, HoldsAdapter(out));
  const auto read = [&](const Parameter& parameter, const Box& box, std::span<float> values) {
    return store.Read(StoredName(kMasterRole, parameter.name), box, values.data(), box.cols.count);
  };
  RETURN_IF_ERROR(CopyCompanions(job, options.run, out, replace));
  RETURN_IF_ERROR(WriteFile(read, AdapterParameters(job.model()), kAdapterTensorPrefix,
                            options.type.safetensors, out / kAdapterWeightsName));
  RETURN_IF_ERROR(RemoveOtherWeights(out, {kAdapterWeightsName}));
  return WriteFileAtomically(out / kAdapterConfigName, config.dump(2) + "\n");
}

}  // namespace

absl::StatusOr<bool> HoldsAdapter(const fs::path& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, LocalStorage().List(folder));
  return std::ranges::any_of(names, IsAdapterFile);
}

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
  return options.adapter ? WriteAdapter(store, manifest.job(), folder, out, options)
                         : WriteModel(store, manifest.job(), folder, out, options);
}

}  // namespace lockstep
