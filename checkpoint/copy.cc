#include "checkpoint/copy.h"

#include "base/status_macros.h"
#include "checkpoint/manifest.h"

namespace lockstep {

absl::StatusOr<v1::Manifest> CopyCheckpoint(Storage& source, const std::filesystem::path& from,
                                            Storage& target, const std::filesystem::path& to,
                                            const std::string& run_id) {
  ASSIGN_OR_RETURN(v1::Manifest manifest, ReadManifest(source, from));
  for (const v1::Shard& shard : manifest.shards()) {
    ASSIGN_OR_RETURN(const std::unique_ptr<ObjectWriter> copy, target.Create(to / shard.file()));
    RETURN_IF_ERROR(CheckShard(
        source, from, shard, [&](int64_t, std::string_view bytes) { return copy->Append(bytes); }));
    RETURN_IF_ERROR(copy->Commit());
  }
  manifest.set_run_id(run_id);
  manifest.set_generation(0);
  RETURN_IF_ERROR(WriteManifest(target, to, manifest));
  return manifest;
}

}  // namespace lockstep
