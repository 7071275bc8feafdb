#include "models/family.h"

#include "absl/log/check.h"

namespace lockstep {
namespace {

void AddAdapters(const v1::ModelConfig::Adapter& adapter, Architecture& architecture) {
  std::map<std::string, AdapterConfig> by_name;
  for (const auto& target : adapter.targets())
    by_name[target.name()] = {target.rank(), target.scale()};
  for (LinearConfig* linear : architecture.LinearLayers()) {
    for (const std::string& name : linear->names) linear->adapters.insert(by_name.extract(name));
  }
  CHECK(by_name.empty()) << by_name.begin()->first << " is no linear layer";
  architecture.trains_only_adapters = true;
}

}  // namespace

#define LOCKSTEP_FAMILY(folder) \
  namespace folder {            \
  Family Definition();          \
  }
#include "models/families.inc"
#undef LOCKSTEP_FAMILY

std::span<const Family> Families() {
  static const Family kFamilies[] = {
#define LOCKSTEP_FAMILY(folder) folder::Definition(),
#include "models/families.inc"
#undef LOCKSTEP_FAMILY
  };
  return kFamilies;
}

const Family* FindFamily(std::string_view model_type) {
  for (const Family& family : Families()) {
    if (family.model_type == model_type) return &family;
  }
  return nullptr;
}

const Family* FamilyOf(const v1::ModelConfig& model) {
  if (!model.family_name().empty()) return FindFamily(model.family_name());
  return FindFamily(model.family() == v1::ModelConfig::FAMILY_LLAMA ? "llama" : "gpt2");
}

Architecture ArchitectureOf(const v1::ModelConfig& model) {
  const Family* family = FamilyOf(model);
  CHECK(family != nullptr) << "this release has no model family " << model.family_name();
  Architecture architecture = family->describe(model);
  architecture.frozen.assign(model.frozen().begin(), model.frozen().end());
  if (model.has_adapter()) AddAdapters(model.adapter(), architecture);
  return architecture;
}

}  // namespace lockstep
