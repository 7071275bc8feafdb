#include "adapter/resolve_adapter.h"

namespace lockstep {

absl::Status ResolveAdapter(const JobFile& file, v1::ResolvedJob&) {
  if (!file.spec.has_lora()) return absl::OkStatus();
  return file.places.Refuse("lora", "is not implemented. Remove it.");
}

absl::Status ResolveAdapterWeights(const JobFile&, v1::ResolvedJob&) { return absl::OkStatus(); }

}  // namespace lockstep
