// The names under which PyTorch programs save a model's tensors.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace lockstep {

// torch.compile, DistributedDataParallel, DeepSpeed, FSDP, activation checkpointing and Lightning
// each put a part into the names of what they wrap, which may be the model or each of its blocks.
inline std::string WithoutWrappers(std::string_view name) {
  static constexpr std::string_view kWrappers[] = {"_orig_mod", "module", "_fsdp_wrapped_module",
                                                   "_checkpoint_wrapped_module", "_forward_module"};
  std::vector<std::string_view> parts = absl::StrSplit(name, '.');
  std::erase_if(parts,
                [](std::string_view part) { return std::ranges::count(kWrappers, part) > 0; });
  return absl::StrJoin(parts, ".");
}

}  // namespace lockstep
