// The paths of the files in a run folder.
#pragma once

#include <filesystem>

#include "proto/job.pb.h"

namespace lockstep {

struct RunFolder {
  std::filesystem::path path;

  std::filesystem::path record() const { return path / "record.sqlite"; }
  // Left by a coordinator that has found the record damaged, for the next one.
  std::filesystem::path damage_note() const { return path / "record.damaged"; }
  std::filesystem::path lock() const { return path / "coordinator.lock"; }
  // This file exists while a coordinator runs, and has its pid and the addresses that it listens
  // on.
  std::filesystem::path endpoints() const { return path / "endpoints.json"; }
  // A relay that hosts a coordinator for other hosts keeps its certificates and tokens here.
  std::filesystem::path relay_credentials() const { return path / "relay-credentials"; }

  // Returns an absolute path or an s3:// address if the job names one.
  std::filesystem::path checkpoints(const v1::JobSpec& spec) const {
    return spec.checkpoint().dir().empty() ? path / "checkpoints"
                                           : std::filesystem::path(spec.checkpoint().dir());
  }
};

}  // namespace lockstep
