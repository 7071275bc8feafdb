#include "cli/verbs/export_run.h"

#include <ranges>

#include "base/error.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "checkpoint/manifest.h"
#include "coordinator/record/record.h"
#include "storage/local_storage.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

struct WholeCheckpoint {
  fs::path folder;
  v1::Manifest manifest;
};

absl::StatusOr<WholeCheckpoint> OpenWhole(Storage& storage, const fs::path& folder) {
  ASSIGN_OR_RETURN(v1::Manifest manifest, ReadWholeCheckpoint(storage, folder));
  return WholeCheckpoint{folder, std::move(manifest)};
}

absl::StatusOr<WholeCheckpoint> NewestWhole(Storage& storage, const fs::path& from) {
  ASSIGN_OR_RETURN(const bool is_a_checkpoint, storage.Exists(from / kManifestName));
  if (is_a_checkpoint) return OpenWhole(storage, from);
  const RunFolder run = {from};
  ASSIGN_OR_RETURN(const Record record, Record::OpenToRead(run));
  ASSIGN_OR_RETURN(const Record::Header header, record.ReadHeader());
  const auto& all = header.checkpoints.checkpoints();
  for (const v1::Checkpoint& one : std::views::reverse(all)) {
    absl::StatusOr<WholeCheckpoint> checkpoint =
        OpenWhole(storage, run.checkpoints(header.job.spec()) / one.name());
    // Only damage justifies older weights. After a failed read the user can try again.
    if (ClassOf(checkpoint.status()) != ErrorClass::kCorruption) return checkpoint;
    Log(checkpoint.status().message());
  }
  return BadInput(
      from.string(),
      all.empty()
          ? ": has no checkpoint. One is written every checkpoint.every_steps, and at the end."
          : ": has no whole checkpoint. Restore one from a copy.");
}

}  // namespace

absl::StatusOr<int64_t> ExportModel(const fs::path& from, const fs::path& out,
                                    const ExportOptions& options) {
  Storage& storage = LocalStorage();
  ASSIGN_OR_RETURN(const WholeCheckpoint checkpoint, NewestWhole(storage, from));
  RETURN_IF_ERROR(ExportCheckpoint(storage, checkpoint.folder, checkpoint.manifest, out, options));
  return checkpoint.manifest.step();
}

}  // namespace lockstep
