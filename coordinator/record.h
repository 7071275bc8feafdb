// The record: a run's job, decisions, checkpoints and outcome, in SQLite. See docs/formats.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "coordinator/database.h"
#include "coordinator/run_folder.h"
#include "proto/record.pb.h"

namespace lockstep {

// Every write is durable when it returns. Other processes may read while one writes.
class Record {
 public:
  static constexpr int kFormatVersion = 1;

  struct Header {
    std::string run_id;
    v1::ResolvedJob job;
    std::optional<v1::Finish> finish;
  };

  // Requires the run folder's lock. Creates the record if there is none.
  static absl::StatusOr<Record> OpenToWrite(const RunFolder& folder);
  static absl::StatusOr<Record> OpenToRead(const RunFolder& folder);

  absl::Status Begin(const std::string& run_id, const v1::ResolvedJob& job);
  absl::Status AddStep(const v1::StepRecord& step);
  absl::Status SetFinish(const v1::Finish& finish);

  // Checkpoints go by their folders' names, so that a run folder can be moved.
  absl::Status AddCheckpoint(int64_t step, const std::string& name);
  absl::Status RemoveCheckpoint(const std::string& name);

  absl::StatusOr<Header> ReadHeader() const;
  absl::StatusOr<int64_t> LastStep() const;  // 0 if there is none.
  absl::Status ForEachStepAfter(int64_t step,
                                absl::FunctionRef<void(const v1::StepRecord&)> visit) const;
  absl::StatusOr<std::vector<std::string>> CheckpointsNewestFirst() const;

 private:
  explicit Record(Database database) : database_(std::move(database)) {}

  absl::StatusOr<int64_t> ReadInteger(std::string_view sql) const;
  absl::StatusOr<int64_t> CheckedVersion(const RunFolder& folder) const;

  Database database_;
};

}  // namespace lockstep
