#include "checkpoint/adapter_weights.h"

#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "checkpoint/tensor_names.h"
#include "models/parameter_table.h"
#include "storage/fingerprint.h"
#include "storage/local_storage.h"

namespace lockstep {

absl::StatusOr<TensorStore> OpenAdapterWeights(const std::filesystem::path& file,
                                               const v1::ModelConfig& model) {
  constexpr char kRemedy[] =
      ". Use the adapter_config.json that was saved with it, and the model that it was trained on.";
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const Parameter& parameter : AdapterParameters(model))
    shapes[parameter.name] = parameter.shape;

  ASSIGN_OR_RETURN(const InputFile input, InputFile::Open(file));
  ASSIGN_OR_RETURN(const std::vector<safetensors::Entry> entries, safetensors::ReadHeader(input));
  TensorStore store(LocalStorage());
  for (const safetensors::Entry& entry : entries) {
    const std::string name(absl::StripPrefix(WithoutWrappers(entry.name), kAdapterTensorPrefix));
    const std::string place = absl::StrCat(file.string(), ": ", entry.name);
    if (!absl::StrContains(name, ".lora_")) {
      return BadInput(place, " replaces a weight of the model, and Lockstep loads only low-rank ",
                      "matrices", kMergeWithPeft);
    }
    const auto shape = shapes.find(name);
    if (shape == shapes.end())
      return BadInput(place, " is no part of this adapter on this model", kRemedy);
    if (entry.shape != shape->second) {
      return BadInput(place, " has shape [", absl::StrJoin(entry.shape, ", "),
                      "], but its rank and the model give [", absl::StrJoin(shape->second, ", "),
                      "]", kRemedy);
    }
    if (safetensors::FloatBytes(entry.dtype) == 0)
      return BadInput(place, " is ", entry.dtype, ". Save it as F32, F16 or BF16.");
    if (store.Has(name))
      return BadInput(place, " is stored twice. Save the adapter again with peft.");
    store.Add(name, 0, 0, file, entry);
  }
  for (const auto& [name, shape] : shapes) {
    if (!store.Has(name))
      return BadInput(file.string(), ": has no tensor ", kAdapterTensorPrefix, name, kRemedy);
  }
  return store;
}

absl::StatusOr<std::optional<TensorStore>> OpenInitialAdapter(const v1::ResolvedJob& job) {
  if (job.adapter_files().empty()) return std::nullopt;
  const v1::Fingerprint& file = job.adapter_files(0);
  RETURN_IF_ERROR(OpenUnchanged(file).status());
  return OpenAdapterWeights(file.path(), job.model());
}

}  // namespace lockstep
