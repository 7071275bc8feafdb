// Opens a run folder, and decides whether the coordinator begins a run, resumes one or must refuse.
#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "coordinator/core/run.h"
#include "coordinator/record/record.h"
#include "coordinator/server/options.h"
#include "coordinator/server/storage_checks.h"
#include "storage/file.h"

namespace lockstep {

struct OpenedRun {
  Descriptor lock;  // Closing it releases the folder, so the lock never outlives the process.
  Record record;
  std::unique_ptr<Storage> storage;  // Of the checkpoints. An external run has none, and no checks.
  Run::Setup setup;                  // The caller adds `tensor_names` and `read_step`.
  std::optional<StorageChecks> checks;
};

// Locks the folder, and begins a run in it or resumes the one that is there. With
// `adopt_checkpoint`, a run that has checkpoints but no record goes on from the newest whole one. A
// refusal changes nothing.
absl::StatusOr<OpenedRun> OpenRun(const CoordinatorOptions& options);

// Returns the refusal that OpenRun() would give, as far as reading can tell, or else a line for
// each key that would change. It takes no lock and writes nothing. `stored` is the folder's header.
absl::StatusOr<std::vector<std::string>> ForeseeOpening(const CoordinatorOptions& options,
                                                        const Record::Header& stored);

}  // namespace lockstep
