#include "checkpoint/model_weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/error.h"
#include "base/json.h"
#include "base/status_macros.h"
#include "checkpoint/adapter_weights.h"
#include "checkpoint/tensor_names.h"
#include "models/family.h"
#include "models/parameter_table.h"
#include "storage/file.h"
#include "storage/fingerprint.h"
#include "storage/local_storage.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxIndexBytes = 16 << 20;

absl::StatusOr<std::vector<fs::path>> FilesOfIndex(const fs::path& index) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(index, kMaxIndexBytes));
  ASSIGN_OR_RETURN(nlohmann::json values, ParseJsonObject(text, index.string()));
  std::set<fs::path> files;
  for (const nlohmann::json& file : values["weight_map"]) {
    if (file.is_string()) files.insert(index.parent_path() / file.get<std::string>());
  }
  if (files.empty())
    return BadInput(index.string(), ": its weight_map names no file. Download or save it again.");
  return std::vector(files.begin(), files.end());
}

// Older versions of transformers saved their causal masks and rotary frequencies beside the
// parameters.
bool IsLeftover(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq");
}

using Shapes = std::map<std::string, std::vector<int64_t>>;

// Returns the parameter that a tensor stands for, or nothing. The model may have been saved without
// its head, and so without `prefix`, or as the attribute `model` of a trainer's own module.
std::optional<std::string> ParameterOf(const std::string& tensor, const std::string& prefix,
                                       const Shapes& shapes) {
  const std::string bare = WithoutWrappers(tensor);
  for (const std::string& name :
       {bare, prefix + bare, std::string(absl::StripPrefix(bare, "model."))}) {
    if (shapes.contains(name)) return name;
  }
  return std::nullopt;
}

std::string HeadName(const v1::ModelConfig& model) {
  return ArchitectureOf(model).head.name + ".weight";
}

}  // namespace

absl::StatusOr<std::vector<fs::path>> FindWeightFiles(const fs::path& folder) {
  std::set<fs::path> found;
  fs::path other_format, adapter;
  // Storage::List would hide a half-written file, and take a missing folder for an empty one.
  ASSIGN_OR_RETURN(const std::vector<std::string> entries, LocalFileSystem().List(folder));
  for (const std::string& entry : entries) {
    const std::string name = absl::AsciiStrToLower(entry);
    if (name.starts_with("adapter_model.")) adapter = folder / entry;
    if (name.starts_with('.') || name.starts_with("adapter_model.")) continue;
    if (name.ends_with(".safetensors") || name == "model.safetensors.index.json")
      found.insert(folder / entry);
    for (const char* end :
         {".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".gguf", ".onnx", ".npz"}) {
      if (name.ends_with(end) && name != "training_args.bin") other_format = folder / entry;
    }
    if (name.find(".safetensors.") != std::string::npos)
      other_format = folder / entry;  // It is an unfinished download.
  }
  if (const fs::path one = folder / "model.safetensors"; found.contains(one))
    return std::vector{one};
  if (const fs::path index = folder / "model.safetensors.index.json"; found.contains(index))
    return FilesOfIndex(index);
  if (found.empty() && !other_format.empty()) {
    return BadInput(
        other_format.string(),
        ": Lockstep reads weights only from safetensors files. Save the model again with "
        "transformers' save_pretrained, or remove this file to start from random weights.");
  }
  if (found.empty() && !adapter.empty()) {
    return BadInput(adapter.string(),
                    ": has an adapter's weights, and its folder has none of the model's. ",
                    "Name that folder in lora.from, and the base model in model.from.");
  }
  return std::vector(found.begin(), found.end());
}

absl::StatusOr<TensorStore> OpenModelWeights(std::span<const fs::path> files,
                                             const v1::ModelConfig& model) {
  constexpr char kRemedy[] = ". Use the config.json that was saved with these weights.";
  Shapes shapes;
  for (const Parameter& parameter : BaseParameters(model)) shapes[parameter.name] = parameter.shape;

  const std::string embedding = BaseParameters(model).front().name;
  const std::string prefix = embedding.substr(0, embedding.find('.') + 1);
  const std::string head_name = HeadName(model);
  // A tied pair may be stored under either name, or both.
  shapes[head_name] = shapes[embedding];

  TensorStore store(LocalStorage());
  for (const fs::path& path : files) {
    ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
    ASSIGN_OR_RETURN(const std::vector<safetensors::Entry> entries, safetensors::ReadHeader(file));
    for (const safetensors::Entry& entry : entries) {
      if (IsLeftover(WithoutWrappers(entry.name))) continue;
      const std::string place = absl::StrCat(path.string(), ": ", entry.name);
      if (entry.name.starts_with(kAdapterTensorPrefix) ||
          absl::StrContains(entry.name, ".base_layer.") || absl::StrContains(entry.name, ".lora_"))
        return BadInput(place, " was saved from a model that still had an adapter on it",
                        kMergeWithPeft);
      const std::optional<std::string> found = ParameterOf(entry.name, prefix, shapes);
      if (!found)
        return BadInput(place, " is no part of the model that config.json describes", kRemedy);
      const std::string& name = *found;
      if (entry.shape != shapes[name]) {
        return BadInput(place, " has shape [", absl::StrJoin(entry.shape, ", "),
                        "], but config.json gives [", absl::StrJoin(shapes[name], ", "), "]",
                        kRemedy);
      }
      if (safetensors::FloatBytes(entry.dtype) == 0)
        return BadInput(place, " is ", entry.dtype, ". Save it as F32, F16 or BF16.");
      if (store.Has(name))
        return BadInput(place, " is stored twice. Keep one set of weights in the folder.");
      store.Add(name, 0, 0, path, entry);
    }
  }
  if (model.tied_head()) {
    shapes.erase(head_name);
    if (!store.Has(embedding)) store.Rename(head_name, embedding);
  }
  for (const auto& [name, shape] : shapes) {
    if (!store.Has(name))
      return BadInput(files.front().string(), ": has no tensor ", name,
                      ", which config.json calls for", kRemedy);
  }
  return store;
}

absl::StatusOr<std::optional<TensorStore>> OpenInitialWeights(const v1::ResolvedJob& job) {
  if (job.weight_files().empty()) return std::nullopt;
  std::vector<fs::path> files;
  for (const v1::Fingerprint& file : job.weight_files()) {
    RETURN_IF_ERROR(OpenUnchanged(file).status());
    files.emplace_back(file.path());
  }
  return OpenModelWeights(files, job.model());
}

absl::Status CheckWeightValues(const TensorStore& store, const fs::path& folder,
                               v1::ResolvedJob& job) {
  const bool fp16 = job.spec().precision() == v1::PRECISION_FP16;
  const float overflow = fp16 ? 65520 : std::numeric_limits<float>::infinity();
  bool warned = false;
  std::vector<float> values;
  std::vector<float> head;
  const std::string head_name = HeadName(job.model());
  for (const Parameter& parameter : BaseParameters(job.model())) {
    for (const Box& box : parameter.Chunks()) {
      values.resize(box.size());
      RETURN_IF_ERROR(store.Read(parameter.name, box, values.data(), box.cols.count));
      const auto bad =
          std::ranges::find_if_not(values, [&](float value) { return std::abs(value) < overflow; });
      if (bad != values.end() && !std::exchange(warned, true)) {
        job.add_notices(absl::StrCat("the initial ", parameter.name, " holds ", *bad,
                                     ", which is not finite", fp16 ? " in fp16" : "",
                                     ": expect every step to be skipped"));
      }
      if (!job.model().tied_head() || parameter.id != 0 || !store.Has(head_name)) continue;
      head.resize(box.size());
      RETURN_IF_ERROR(store.Read(head_name, box, head.data(), box.cols.count));
      if (std::memcmp(head.data(), values.data(), head.size() * sizeof(float)) != 0) {
        return BadInput(folder.string(), ": ", head_name, " differs from ", parameter.name,
                        ", but config.json ties them. Set \"tie_word_embeddings\": false.");
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
