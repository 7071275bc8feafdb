// The names of a checkpoint's folder, of its manifest, and of a run's mark.
#pragma once

#include <cstdint>
#include <optional>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace lockstep {

inline constexpr char kManifestName[] = "manifest.json";

inline std::string NewRunId() { return absl::StrFormat("%08x", std::random_device()()); }

// The name includes the run and the generation, so that a worker of another run, or a stale worker
// of this one, never writes into the same folder.
inline std::string CheckpointFolderName(int64_t step, std::string_view run_id,
                                        uint64_t generation) {
  return absl::StrFormat("step-%08d-%s-g%d", step, run_id, generation);
}

// See checkpoint/mark.h.
inline std::string MarkName(std::string_view run_id) { return absl::StrFormat(".mark-%s", run_id); }

struct CheckpointLabel {
  int64_t step = 0;
  std::string run_id;
  uint64_t generation = 0;
};

// A name may also end in -N, if the step's first checkpoint failed and was tried again. A user's
// copy, such as NAME.bak, does not parse, and so is never pruned.
inline std::optional<CheckpointLabel> ParseCheckpointFolderName(std::string_view name) {
  const std::vector<std::string_view> parts = absl::StrSplit(name, '-');
  CheckpointLabel label;
  int64_t number = 0;
  if ((parts.size() != 4 && (parts.size() != 5 || !absl::SimpleAtoi(parts[4], &number))) ||
      parts[0] != "step" || !absl::SimpleAtoi(parts[1], &label.step) ||
      !parts[3].starts_with('g') || !absl::SimpleAtoi(parts[3].substr(1), &label.generation)) {
    return std::nullopt;
  }
  label.run_id = parts[2];
  return label;
}

}  // namespace lockstep
