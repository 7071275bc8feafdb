// The coordinator's view of the folder that holds the checkpoints.
#pragma once

#include <filesystem>
#include <future>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/core/effects.h"

namespace lockstep {

// The names of the folders that have a manifest, with the highest step first.
std::vector<std::string> ListCheckpoints(const std::filesystem::path& root);

// Deletes on other threads, since a large checkpoint on shared storage takes longer than a step.
// Destruction waits for them.
class Pruner {
 public:
  Pruner(std::filesystem::path root, std::string run_id)
      : root_(std::move(root)), run_id_(std::move(run_id)) {}

  void Start(const Prune& prune);

 private:
  const std::filesystem::path root_;
  const std::string run_id_;
  std::map<std::string, std::future<void>> deleting_;
};

}  // namespace lockstep
