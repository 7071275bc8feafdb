#include "models/family.h"

#include "absl/log/check.h"

namespace lockstep {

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
  return architecture;
}

}  // namespace lockstep
