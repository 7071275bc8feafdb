#include "cli/verbs/export_run.h"

#include "base/error.h"
#include "base/log.h"
#include "base/retry.h"
#include "base/status_macros.h"
#include "checkpoint/checkpoint_storage.h"
#include "checkpoint/hold.h"
#include "checkpoint/listing.h"
#include "checkpoint/manifest.h"
#include "coordinator/record/record.h"
#include "job/job_file.h"
#include "storage/address.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Returns the names of the checkpoints to choose from, newest first.
using Lister = absl::FunctionRef<absl::StatusOr<std::vector<std::string>>()>;

struct Exporter {
  // Returns the checkpoint's step.
  absl::StatusOr<int64_t> ExportOne(Storage& storage, const fs::path& folder) const {
    return ReadAgainIfDamaged([&]() -> absl::StatusOr<int64_t> {
      ASSIGN_OR_RETURN(const v1::Manifest manifest, ReadManifest(storage, folder));
      RETURN_IF_ERROR(ExportCheckpoint(storage, folder, manifest, out, options));
      return manifest.step();
    });
  }

  absl::StatusOr<int64_t> ExportNewestWhole(Storage& storage, const fs::path& root,
                                            Lister list) const {
    Hold hold(storage, root);
    ASSIGN_OR_RETURN(const std::vector<std::string> names, list());
    ASSIGN_OR_RETURN(const std::vector<std::string> present, storage.List(root));
    if (std::ranges::find_first_of(names, present) == names.end()) {
      return BadInput(root.string(), ": has no whole checkpoint, and no ", names.front(),
                      " at all. Mount the run's storage there.");
    }
    for (const std::string& name : names) {
      hold.Narrow(name);
      absl::StatusOr<int64_t> step = ExportOne(storage, root / name);
      // Only damage justifies older weights.
      if (ClassOf(step.status()) != ErrorClass::kCorruption) return step;
      // Where no hold could be written, the run may have pruned the checkpoint.
      ASSIGN_OR_RETURN(const std::vector<std::string> now, list());
      if (std::ranges::find(now, name) == now.end())
        return PassingError((root / name).string(), ": was pruned while it was read. Try again.");
      Log(step.status().message());
    }
    return BadInput(from.string(), ": has no whole checkpoint",
                    choice.kind == StepChoice::kNewest ? "" : " of that step",
                    ". Restore one from a copy.");
  }

  absl::StatusOr<int64_t> Export() const {
    const std::unique_ptr<Storage> storage = CheckpointStorage(from, DefaultJobSpec().faults());
    ASSIGN_OR_RETURN(const bool is_a_checkpoint, storage->Exists(from / kManifestName));
    if (is_a_checkpoint) {
      if (choice.kind != StepChoice::kNewest)
        return BadInput(from.string(),
                        ": is one checkpoint. Name the run folder, or leave out --step.");
      std::optional<Hold> hold;
      if (ParseCheckpointFolderName(from.filename().native()))
        hold.emplace(*storage, from.parent_path()).Narrow(from.filename());
      return ExportOne(*storage, from);
    }
    if (IsS3Address(from.native())) {
      return ExportNewestWhole(*storage, from, [&]() -> absl::StatusOr<std::vector<std::string>> {
        ASSIGN_OR_RETURN(std::vector<std::string> names, ListCheckpoints(*storage, from));
        return ChooseAmong(std::move(names), choice, from, /*record=*/nullptr);
      });
    }
    ASSIGN_OR_RETURN(const Record::Header header, Record::ReadHeaderIn({from}));
    const fs::path root = RunFolder{from}.checkpoints(header.job.spec());
    ASSIGN_OR_RETURN(const int64_t step,
                     ExportNewestWhole(*CheckpointStorage(root, DefaultJobSpec().faults()), root,
                                       [&] { return ChooseInRun({from}, choice); }));
    WarnIfUnhealthy({from}, step).IgnoreError();  // The export stands, whatever the rows say.
    return step;
  }

  const fs::path from;
  const fs::path& out;
  const ExportOptions& options;
  const StepChoice choice;
};

}  // namespace

absl::StatusOr<int64_t> ExportModel(const fs::path& from, const fs::path& out,
                                    const ExportOptions& options, StepChoice choice) {
  constexpr absl::Duration kPatience = absl::Seconds(3);
  const std::optional<std::string> address = NormalS3Address(from.native());
  if (!address && IsMeantAsUrl(from.native()))
    return BadInput(from.string(), ": is not a folder. ", kHowToWriteS3);
  const fs::path folder = from.has_filename() ? from : from.parent_path();
  // A checkpoint that lies in a run folder is two levels below it.
  ExportOptions of_run = options;
  const bool is_a_checkpoint = ParseCheckpointFolderName(folder.filename().native()).has_value();
  if (!address) of_run.run = is_a_checkpoint ? folder / "../.." : folder;
  const Exporter exporter = {address.value_or(folder), out, of_run, choice};
  return Retry(kPatience, [&] { return exporter.Export(); });
}

}  // namespace lockstep
