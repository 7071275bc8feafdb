#include "cli/verbs/model_folder.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>

#include "absl/strings/str_format.h"
#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "checkpoint/manifest.h"
#include "coordinator/record/record.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxCompanionBytes = 256 << 20;
constexpr char kIndexName[] = "model.safetensors.index.json";

struct Checkpoint {
  fs::path folder;
  v1::Manifest manifest;
};

absl::StatusOr<Checkpoint> OpenWhole(const fs::path& folder) {
  ASSIGN_OR_RETURN(v1::Manifest manifest, ReadWholeCheckpoint(folder));
  return Checkpoint{folder, std::move(manifest)};
}

// `path` is a run folder, or one checkpoint's own folder.
absl::StatusOr<Checkpoint> NewestWhole(const fs::path& path) {
  if (std::error_code ignored; fs::exists(path / kManifestName, ignored)) return OpenWhole(path);
  const RunFolder run = {path};
  ASSIGN_OR_RETURN(const Record record, Record::OpenToRead(run));
  ASSIGN_OR_RETURN(const Record::Header header, record.ReadHeader());
  const auto& all = header.checkpoints.checkpoints();
  for (const v1::Checkpoint& one : std::views::reverse(all)) {
    absl::StatusOr<Checkpoint> checkpoint =
        OpenWhole(run.checkpoints(header.job.spec()) / one.name());
    if (checkpoint.ok()) return checkpoint;
    Log(checkpoint.status().message());
  }
  return BadInput(
      path.string(),
      all.empty()
          ? ": has no checkpoint. One is written every checkpoint.every_steps, and at the end."
          : ": has no whole checkpoint. Restore one from a copy.");
}

// Goes a few rows at a time, so memory does not grow with the model.
absl::Status WriteFile(const TensorStore& store, const std::vector<Parameter>& parameters,
                       std::string_view dtype, const fs::path& path) {
  std::vector<safetensors::Entry> entries;
  entries.reserve(parameters.size());
  for (const Parameter& parameter : parameters)
    entries.push_back({parameter.name, std::string(dtype), parameter.shape});

  ASSIGN_OR_RETURN(OutputFile file, OutputFile::Create(path));
  RETURN_IF_ERROR(file.Append(safetensors::MakeHeader(entries)));
  std::vector<float> values;
  for (const Parameter& parameter : parameters) {
    bool finite = true;
    for (const Box& box : parameter.Chunks()) {
      values.resize(box.size());
      RETURN_IF_ERROR(
          store.Read(StoredName(kMasterRole, parameter.name), box, values.data(), box.cols.count));
      const std::string bytes = safetensors::Encode(dtype, values);
      RETURN_IF_ERROR(file.Append(bytes));
      safetensors::Decode(dtype, bytes, values);
      finite =
          finite && std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
    }
    if (!finite)
      Log(absl::StrCat("warning: ", parameter.name, " holds values that are not finite in ",
                       dtype));
  }
  return file.Commit();
}

// Returns the names of the files.
absl::StatusOr<std::set<std::string>> WriteWeights(const Checkpoint& checkpoint,
                                                   const ExportOptions& options,
                                                   const fs::path& out) {
  ASSIGN_OR_RETURN(const TensorStore store, OpenShards(checkpoint.folder, checkpoint.manifest));
  std::vector<std::vector<Parameter>> files;
  int64_t total = 0, room = -1;
  for (Parameter& parameter : LogicalParameters(checkpoint.manifest.job().model())) {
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

// Those of a model that was there before, which a reader might prefer to ours.
void RemoveOtherWeights(const fs::path& out, const std::set<std::string>& ours) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(out, ignored)) {
    const std::string name = entry.path().filename();
    if (IsWeightFile(name) && !ours.contains(name)) fs::remove(entry.path(), ignored);
  }
}

// Those of a model that was there before go, if this one has none.
absl::Status CopyCompanions(const fs::path& model, const fs::path& out, bool replace) {
  std::error_code ignored;
  if (!fs::exists(model, ignored))
    Log(absl::StrCat("warning: ", model.string(),
                     " has gone. If it had a tokenizer, copy that yourself."));
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "tokenizer.model",
                           "special_tokens_map.json", "added_tokens.json", "vocab.json",
                           "merges.txt", "chat_template.jinja", "generation_config.json"}) {
    if (!fs::exists(model / name, ignored)) {
      if (replace && fs::exists(model, ignored)) fs::remove(out / name, ignored);
      continue;
    }
    ASSIGN_OR_RETURN(const std::string contents, ReadFile(model / name, kMaxCompanionBytes));
    RETURN_IF_ERROR(WriteFileAtomically(out / name, contents));
  }
  return absl::OkStatus();
}

absl::Status WriteConfig(const Checkpoint& checkpoint, std::string_view dtype,
                         const fs::path& out) {
  ASSIGN_OR_RETURN(
      nlohmann::json config,
      ParseJsonObject(checkpoint.manifest.job().model().config_json(), checkpoint.folder.string()));
  const nlohmann::json type = config["model_type"];
  config["architectures"] = {type == "gpt2"      ? "GPT2LMHeadModel"
                             : type == "qwen2"   ? "Qwen2ForCausalLM"
                             : type == "mistral" ? "MistralForCausalLM"
                                                 : "LlamaForCausalLM"};
  config["dtype"] = config["torch_dtype"] = dtype;  // Its names from transformers 5 on, and before.
  return WriteFileAtomically(out / "config.json", config.dump(2) + "\n");
}

}  // namespace

bool HoldsModel(const fs::path& folder) {
  std::error_code ignored;
  return std::ranges::any_of(
      fs::directory_iterator(folder, ignored), [](const fs::directory_entry& entry) {
        return entry.path().filename() == "config.json" || IsWeightFile(entry.path().filename());
      });
}

absl::StatusOr<int64_t> ExportModel(const fs::path& from, const fs::path& out,
                                    const ExportOptions& options) {
  ASSIGN_OR_RETURN(const Checkpoint checkpoint, NewestWhole(from));
  if (const absl::Status created = CreateFolders(out); !created.ok())
    return BadInput(created.message(), ". Name another folder.");
  const bool replace = HoldsModel(out);
  ASSIGN_OR_RETURN(const std::set<std::string> names, WriteWeights(checkpoint, options, out));
  RemoveOtherWeights(out, names);
  RETURN_IF_ERROR(CopyCompanions(checkpoint.manifest.job().spec().model().from(), out, replace));
  RETURN_IF_ERROR(WriteConfig(checkpoint, options.type.torch, out));
  return checkpoint.manifest.step();
}

}  // namespace lockstep
