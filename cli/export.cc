// lockstep export
#include <algorithm>
#include <cmath>
#include <iostream>
#include <ranges>

#include "absl/strings/ascii.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "cli/verbs.h"
#include "coordinator/record.h"
#include "job/checkpoint.h"
#include "job/json.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

struct ExportType {
  std::string_view flag, safetensors, torch;
};
constexpr ExportType kTypes[] = {
    {"fp32", "F32", "float32"}, {"fp16", "F16", "float16"}, {"bf16", "BF16", "bfloat16"}};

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
    Say(checkpoint.status().message());
  }
  return BadInput(
      path.string(),
      all.empty()
          ? ": has no checkpoint. One is written every checkpoint.every_steps, and at the end."
          : ": has no whole checkpoint. Restore one from a copy.");
}

// Goes a few rows at a time, so memory does not grow with the model.
absl::Status WriteWeights(const Checkpoint& checkpoint, std::string_view dtype,
                          const fs::path& path) {
  ASSIGN_OR_RETURN(const TensorStore store, OpenShards(checkpoint.folder, checkpoint.manifest));
  const std::vector<Parameter> parameters = LogicalParameters(checkpoint.manifest.job().model());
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
      Say(absl::StrCat("warning: ", parameter.name, " holds values that are not finite in ",
                       dtype));
  }
  return file.Commit();
}

absl::Status WriteConfig(const Checkpoint& checkpoint, std::string_view dtype,
                         const fs::path& path) {
  ASSIGN_OR_RETURN(
      nlohmann::json config,
      ParseJsonObject(checkpoint.manifest.job().model().config_json(), checkpoint.folder.string()));
  config["architectures"] = {"GPT2LMHeadModel"};
  config["dtype"] = config["torch_dtype"] = dtype;  // Its names from transformers 5 on, and before.
  return WriteFileAtomically(path, config.dump(2) + "\n");
}

absl::StatusOr<int> Export(const CommandLine& line) {
  const auto* type = std::ranges::find(kTypes, absl::AsciiStrToLower(line.Get("dtype", "fp32")),
                                       &ExportType::flag);
  if (type == std::end(kTypes))
    return BadInput("--dtype is ", line.Get("dtype"), ". Use fp32, fp16 or bf16.");
  const fs::path weights = fs::path(line.argument(1)) / "model.safetensors";
  const fs::path config = fs::path(line.argument(1)) / "config.json";
  if (std::error_code ignored;
      !line.Has("force") && (fs::exists(weights, ignored) || fs::exists(config, ignored))) {
    return BadInput(line.argument(1),
                    ": already holds a model. Name another folder, or replace it with --force.");
  }
  ASSIGN_OR_RETURN(const Checkpoint checkpoint, NewestWhole(line.argument(0)));
  if (const absl::Status created = CreateFolders(line.argument(1)); !created.ok())
    return BadInput(created.message(), ". Name another folder.");
  RETURN_IF_ERROR(WriteWeights(checkpoint, type->safetensors, weights));
  RETURN_IF_ERROR(WriteConfig(checkpoint, type->torch, config));
  std::cout << "exported step " << checkpoint.manifest.step() << " to " << line.argument(1)
            << " in " << type->flag << "\n";
  return kExitDone;
}

}  // namespace

Verb ExportVerb() {
  return {{.command = "lockstep export",
           .summary = "Writes a run's newest whole checkpoint as a Hugging Face folder.",
           .arguments = {"DIR", "OUT"},
           .flags = {{"dtype", "TYPE", "fp32 (the default), fp16 or bf16"},
                     {"force", "", "replace a model that OUT already holds"}}},
          Export};
}

}  // namespace lockstep
