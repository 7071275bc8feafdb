// What a coordinator makes sure of before it writes or deletes anything beside the checkpoints.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/status.h"
#include "coordinator/record/run_folder.h"
#include "proto/record.pb.h"
#include "storage/storage.h"

namespace lockstep {

struct StorageChecks {
  Storage& storage;
  RunFolder folder;
  std::filesystem::path root;
  std::filesystem::path mark;
  std::string run_id;
  bool named_by_job;  // False if `root` is the default, in the run folder.

  // Returns a lasting fault if the record has checkpoints, and the root shows nothing of the run.
  absl::Status RequireCheckpoints(const v1::CheckpointList& listed) const;

  // For a run that has claimed the root: false if it shows neither that claim nor a committed
  // checkpoint, as the folder under a lost mount does.
  absl::StatusOr<bool> ShowsTheRun() const;
  absl::Status RequireTheRun() const;  // The same, with a lasting fault for false.
  std::string DescribeEmptyRoot() const;

  // Puts back a mark that was deleted, and writes a probe. Returns false, and writes nothing,
  // unless ShowsTheRun().
  absl::StatusOr<bool> TryWriting() const;

  // Removes a worker's probe. It is corruption if the mark is here, and the probe is not.
  absl::Status CollectProbe(uint32_t number) const;

  // A record that was put back from a copy would prune the checkpoints that it does not know.
  absl::Status RefuseStaleRecord() const;

  // Makes the root this run folder's, and places the mark.
  absl::Status Claim() const;
};

}  // namespace lockstep
