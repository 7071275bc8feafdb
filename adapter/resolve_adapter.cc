#include "adapter/resolve_adapter.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "adapter/adapter_config.h"
#include "base/status_macros.h"
#include "checkpoint/adapter_weights.h"
#include "storage/fingerprint.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int kDefaultRank = 16;
constexpr double kDefaultAlpha = 32;

bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

// Returns the adapter that the job's own keys describe.
absl::StatusOr<LoraPlan> PlanOfJob(const JobFile& file, const v1::ModelConfig& model) {
  const v1::LoraSpec& lora = file.spec.lora();
  LoraPlan plan = {.rank = lora.has_rank() ? lora.rank() : kDefaultRank,
                   .alpha = lora.has_alpha() ? lora.alpha() : kDefaultAlpha};
  if (plan.rank < 1 || plan.rank > kMostAdapterRank)
    return file.places.Refuse("lora.rank", "is ", plan.rank, ". Use 1 to ", kMostAdapterRank, ".");
  if (!(plan.alpha > 0) || !std::isfinite(plan.alpha))
    return file.places.Refuse("lora.alpha", "is ", plan.alpha, ". Use a number above 0.");

  const auto names = [](const std::string& target, const AdaptableLayer& layer) {
    return target == kAllLinear || IsNamedBy(layer.name, target);
  };
  const std::vector<AdaptableLayer> layers = AdaptableLayers(model);
  LoraPlan all;
  for (const AdaptableLayer& layer : layers) {
    all.targets.push_back({layer.name, plan.rank, plan.alpha});
    const auto names_it = [&](const std::string& target) { return names(target, layer); };
    if (lora.targets().empty() || std::ranges::any_of(lora.targets(), names_it))
      plan.targets.push_back(all.targets.back());
  }
  for (const std::string& target : lora.targets()) {
    if (std::ranges::any_of(layers,
                            [&](const AdaptableLayer& layer) { return names(target, layer); }))
      continue;
    return file.places.Refuse("lora.targets", "has ", target,
                              ", which is no linear layer in a block of this model. Use some of ",
                              absl::StrJoin(ShortTargets(all, model), ", "), ".");
  }
  return plan;
}

// Returns the adapter of `lora.from`. What else the job says of it, in `asked`, must agree.
absl::StatusOr<LoraPlan> PlanOfFolder(const JobFile& file, const LoraPlan& asked,
                                      v1::ResolvedJob& job) {
  const fs::path folder = job.spec().lora().from(), config = folder / kAdapterConfigName;
  if (!Exists(config)) {
    return file.places.Refuse("lora.from", "is ", folder.string(),
                              ", which is not a folder with an ", kAdapterConfigName,
                              ". Name one that peft or `lockstep export --adapter` wrote.");
  }
  std::vector<std::string> notices;
  ASSIGN_OR_RETURN(LoraPlan plan, ReadAdapterConfig(config, job.model(), notices));
  job.mutable_notices()->Add(notices.begin(), notices.end());

  const auto refuse = [&](std::string_view key, const auto& given, const auto& saved) {
    return file.places.Refuse(key, "is ", given, ", but ", config.string(), " has ", saved,
                              ". Remove the key, or remove lora.from to train a new adapter.");
  };
  const v1::LoraSpec& lora = file.spec.lora();
  if (lora.has_rank() && asked.rank != plan.rank) return refuse("lora.rank", asked.rank, plan.rank);
  if (lora.has_alpha() && asked.alpha != plan.alpha)
    return refuse("lora.alpha", asked.alpha, plan.alpha);
  const std::vector<std::string> saved = ShortTargets(plan, job.model());
  if (!lora.targets().empty() && ShortTargets(asked, job.model()) != saved)
    return refuse("lora.targets", absl::StrJoin(lora.targets(), ", "),
                  absl::StrJoin(saved, ", ").substr(0, 300));
  return plan;
}

void Store(const LoraPlan& plan, v1::ResolvedJob& job) {
  v1::LoraSpec& lora = *job.mutable_spec()->mutable_lora();
  lora.set_rank(plan.rank);
  lora.set_alpha(plan.alpha);
  const std::vector<std::string> targets = ShortTargets(plan, job.model());
  lora.mutable_targets()->Assign(targets.begin(), targets.end());

  v1::ModelConfig::Adapter adapter;
  adapter.set_config_json(AdapterConfigOf(plan, job.model()));
  for (const auto& [name, rank, alpha] : plan.targets) {
    v1::ModelConfig::Adapter::Target& target = *adapter.add_targets();
    target.set_name(name);
    target.set_rank(rank);
    target.set_scale(alpha / (plan.rank_stabilized ? std::sqrt(rank) : rank));
  }
  *job.mutable_model()->mutable_adapter() = std::move(adapter);
}

}  // namespace

absl::Status CheckAdapterInModelFolder(const JobFile& file, const v1::JobSpec& spec) {
  const fs::path folder = spec.model().from();
  if (!Exists(folder / kAdapterConfigName)) return absl::OkStatus();
  if (!Exists(folder / "config.json")) {
    return file.places.Refuse(
        "model.from", "is ", folder.string(),
        ", which holds an adapter and no model. Name it in lora.from, and in model.from "
        "the base_model_name_or_path of its ",
        kAdapterConfigName, ".");
  }
  std::error_code ignored;
  if (fs::equivalent(spec.lora().from(), folder, ignored)) return absl::OkStatus();
  return file.places.Refuse(
      "model.from", "is ", folder.string(), ", whose ", kAdapterConfigName,
      " makes transformers put an adapter on top of the model. Name that folder in "
      "lora.from too, to go on with the adapter, or move the file away, to do without it.");
}

absl::Status ResolveAdapter(const JobFile& file, v1::ResolvedJob& job) {
  if (!file.spec.has_lora()) return absl::OkStatus();
  ASSIGN_OR_RETURN(LoraPlan plan, PlanOfJob(file, job.model()));
  if (!job.spec().lora().from().empty()) {
    ASSIGN_OR_RETURN(plan, PlanOfFolder(file, plan, job));
  }
  Store(plan, job);
  return absl::OkStatus();
}

absl::Status ResolveAdapterWeights(const JobFile& file, v1::ResolvedJob& job) {
  if (!job.model().has_adapter()) return absl::OkStatus();
  if (job.weight_files().empty())
    job.add_notices("model.from has no weights, so lora adapts random ones that stay as they are");
  const fs::path folder = job.spec().lora().from(), weights = folder / kAdapterWeightsName;
  if (folder.empty()) return absl::OkStatus();
  if (!Exists(weights)) {
    return file.places.Refuse(
        "lora.from", "is ", folder.string(), ", which has no ", kAdapterWeightsName,
        ". Save the adapter again with peft's save_pretrained, which writes one.");
  }
  RETURN_IF_ERROR(OpenAdapterWeights(weights, job.model()).status());
  ASSIGN_OR_RETURN(const InputFile input, InputFile::Open(weights));
  ASSIGN_OR_RETURN(*job.add_adapter_files(), FingerprintOf(input));
  return absl::OkStatus();
}

}  // namespace lockstep
