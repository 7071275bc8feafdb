#include "adapter/targets.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "models/family.h"

namespace lockstep {
namespace {

std::string LastPart(const std::string& name) { return name.substr(name.rfind('.') + 1); }

}  // namespace

std::vector<AdaptableLayer> AdaptableLayers(const v1::ModelConfig& model) {
  Architecture architecture = ArchitectureOf(model);
  const std::vector<LinearConfig*> linears = architecture.LinearLayers();
  const size_t in_a_block = linears.size() / architecture.blocks.size();
  std::vector<AdaptableLayer> layers;
  for (size_t i = 0; i < linears.size(); ++i) {
    for (const std::string& name : linears[i]->names)
      layers.push_back({name, static_cast<int>(i / in_a_block)});
  }
  return layers;
}

std::vector<std::string> OtherLayers(const v1::ModelConfig& model) {
  const Architecture architecture = ArchitectureOf(model);
  std::vector<std::string> names = {architecture.embedding.name, architecture.head.name};
  if (const auto& positions = architecture.embedding.positions) names.push_back(positions->name);
  return names;
}

bool IsNamedBy(std::string_view layer, std::string_view target) {
  return layer == target || layer.ends_with(absl::StrCat(".", target));
}

std::vector<std::string> ShortTargets(const LoraPlan& plan, const v1::ModelConfig& model) {
  std::set<std::string> whole, ends;
  for (const LoraPlan::Target& target : plan.targets) {
    whole.insert(target.name);
    ends.insert(LastPart(target.name));
  }
  const bool ends_suffice =
      std::ranges::all_of(AdaptableLayers(model), [&](const AdaptableLayer& layer) {
        return whole.contains(layer.name) || !ends.contains(LastPart(layer.name));
      });
  const std::set<std::string>& chosen = ends_suffice ? ends : whole;
  return {chosen.begin(), chosen.end()};
}

}  // namespace lockstep
