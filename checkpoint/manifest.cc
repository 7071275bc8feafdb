#include "checkpoint/manifest.h"

#include <map>
#include <optional>

#include "absl/crc/crc32c.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "checkpoint/block_checksums.h"
#include "google/protobuf/util/json_util.h"
#include "job/job_version.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
namespace json = google::protobuf::json;

// The first release listed every data file in a manifest.
constexpr int64_t kMaxManifestBytes = 1 << 30;

// Returns the first bytes of a manifest: the opening brace, and the checksum of all the rest.
std::string Opening(std::string_view rest) {
  return absl::StrFormat("{\n \"crc32c\": \"%08x\",",
                         static_cast<uint32_t>(absl::ComputeCrc32c(rest)));
}

bool MatchesItsChecksum(std::string_view text) {
  const size_t opening_bytes = Opening("").size();
  return text.size() >= opening_bytes && text.starts_with(Opening(text.substr(opening_bytes)));
}

template <typename... Parts>
absl::Status Damaged(const fs::path& path, const Parts&... how) {
  return CorruptionError(path.string(), ": is damaged: ", how...);
}

// Its writer has checked every byte. This checks that it was written where this host looks.
absl::Status RequireReadable(Storage& storage, const fs::path& shard, int64_t bytes) {
  ASSIGN_OR_RETURN(const std::optional<int64_t> size, storage.Size(shard));
  if (size != bytes) {
    return HostError(shard.string(), ": a worker wrote ", bytes, " bytes, but this host ",
                     size ? absl::StrCat("sees ", *size) : "sees no such file",
                     ". Put checkpoint.dir on storage that every host shares.");
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<ObjectReader> file, storage.Open(shard));
  char last = 0;
  return file->Read(bytes - 1, {&last, 1});
}

// The error is a host's only if other shards are seen. If none is, this host's view may be stale.
absl::Status RequireAllReadable(Storage& storage, const fs::path& folder,
                                const v1::Manifest& manifest) {
  absl::Status first_unseen;
  bool any_seen = false;
  for (const v1::Shard& shard : manifest.shards()) {
    absl::Status seen = RequireReadable(storage, folder / shard.file(), shard.bytes());
    if (!seen.ok() && ClassOf(seen) != ErrorClass::kHost) return seen;
    any_seen |= seen.ok();
    first_unseen.Update(seen);
  }
  return any_seen || first_unseen.ok() ? first_unseen : PassingError(first_unseen.message());
}

// Opens the shards of one checkpoint, each only once all of it has been checked.
class CheckedShards {
 public:
  CheckedShards(Storage& storage, fs::path folder)
      : storage_(storage), folder_(std::move(folder)) {}

  // Returns the shard's header, which is not yet checked.
  absl::StatusOr<std::vector<safetensors::Entry>> Add(const v1::Shard& shard) {
    ASSIGN_OR_RETURN(const auto file, OpenExpected(storage_, folder_ / shard.file()));
    ASSIGN_OR_RETURN(std::vector<safetensors::Entry> header, ReadOwnHeader(*file));
    shards_[folder_ / shard.file()] = {shard, header};
    return header;
  }

  absl::StatusOr<std::unique_ptr<ObjectReader>> Open(const fs::path& path) {
    Known& known = shards_.at(path);
    if (!known.checksums) return Check(known);
    ASSIGN_OR_RETURN(std::unique_ptr<ObjectReader> file, OpenExpected(storage_, path));
    return known.checksums->Guard(std::move(file));
  }

 private:
  struct Known {
    v1::Shard shard;
    std::vector<safetensors::Entry> header;
    std::optional<BlockChecksums> checksums;  // Set once the shard has been checked.
  };

  // A malformed header would be bad input in a user's file, but Lockstep wrote this one.
  static absl::StatusOr<std::vector<safetensors::Entry>> ReadOwnHeader(const ObjectReader& file) {
    absl::StatusOr<std::vector<safetensors::Entry>> header = safetensors::ReadHeader(file);
    if (ClassOf(header.status()) != ErrorClass::kJob) return header;
    return CorruptionError(header.status().message());
  }

  absl::StatusOr<std::unique_ptr<ObjectReader>> Check(Known& known) {
    const fs::path path = folder_ / known.shard.file();
    BlockChecksums checksums;
    RETURN_IF_ERROR(
        CheckShard(storage_, folder_, known.shard, [&](int64_t, std::string_view bytes) {
          checksums.Append(bytes);
          return absl::OkStatus();
        }));
    ASSIGN_OR_RETURN(std::unique_ptr<ObjectReader> file, OpenExpected(storage_, path));
    file = checksums.Guard(std::move(file));
    ASSIGN_OR_RETURN(const std::vector<safetensors::Entry> header, ReadOwnHeader(*file));
    if (header != known.header)
      return PassingError(path.string(), ": cannot read: two reads gave different headers");
    known.checksums = std::move(checksums);
    return file;
  }

  Storage& storage_;
  const fs::path folder_;
  std::map<fs::path, Known> shards_;
};

absl::Status AddPieces(const absl::StatusOr<std::vector<safetensors::Entry>>& entries,
                       const fs::path& path, TensorStore& store) {
  RETURN_IF_ERROR(entries.status());
  for (const safetensors::Entry& entry : *entries) {
    const std::vector<std::string> parts = absl::StrSplit(entry.name, absl::ByAnyChar("@,"));
    uint32_t row = 0;
    uint32_t col = 0;
    if (parts.size() != 3 || !absl::SimpleAtoi(parts[1], &row) ||
        !absl::SimpleAtoi(parts[2], &col) || entry.shape.size() != 2 || entry.dtype != "F32") {
      return Damaged(path, entry.name, " is not a piece of a tensor.");
    }
    store.Add(parts[0], row, col, path, entry);
  }
  return absl::OkStatus();
}

}  // namespace

std::string StoredName(std::string_view role, std::string_view parameter) {
  return absl::StrCat(role, "/", parameter);
}

std::string PieceName(std::string_view role, std::string_view parameter, const Box& box) {
  return absl::StrCat(StoredName(role, parameter), "@", box.rows.first, ",", box.cols.first);
}

absl::Status CheckShard(Storage& storage, const fs::path& folder, const v1::Shard& shard,
                        const ChunkInspector& inspect) {
  const fs::path path = folder / shard.file();
  ASSIGN_OR_RETURN(const std::unique_ptr<ObjectReader> file, OpenExpected(storage, path));
  if (file->size() != shard.bytes()) {
    return Damaged(path, "it has ", file->size(), " bytes, and was written with ", shard.bytes(),
                   ".");
  }
  ASSIGN_OR_RETURN(const uint32_t crc32c, Crc32cOf(*file, inspect));
  if (crc32c == shard.crc32c()) return absl::OkStatus();
  return Damaged(path, "its checksum differs from the manifest's.");
}

absl::Status WriteManifest(Storage& storage, const fs::path& folder, v1::Manifest manifest) {
  RETURN_IF_ERROR(RequireAllReadable(storage, folder, manifest));
  manifest.set_format_version(VersionOf(manifest.job()));
  std::string text;
  RETURN_IF_ERROR(json::MessageToJsonString(manifest, &text,
                                            {.add_whitespace = true,
                                             .always_print_fields_with_no_presence = true,
                                             .preserve_proto_field_names = true}));
  text.erase(0, 1);  // Opening() brings its own brace.
  RETURN_IF_ERROR(WriteObject(storage, folder / kManifestName, Opening(text) + text));
  return ReadManifest(storage, folder).status();
}

absl::StatusOr<v1::Manifest> ReadManifest(Storage& storage, const fs::path& folder) {
  const fs::path path = folder / kManifestName;
  ASSIGN_OR_RETURN(const std::unique_ptr<ObjectReader> file, OpenExpected(storage, path));
  if (file->size() > kMaxManifestBytes) return Damaged(path, "it is larger than any manifest.");
  ASSIGN_OR_RETURN(const std::string text, ReadAll(*file, kMaxManifestBytes));
  v1::Manifest manifest;
  const absl::Status parsed =
      json::JsonStringToMessage(text, &manifest, {.ignore_unknown_fields = true});
  const bool intact = MatchesItsChecksum(text);
  if (manifest.format_version() > kCheckpointFormatVersion) {
    const std::string too_new =
        absl::StrCat("has format version ", manifest.format_version(),
                     ", and this Lockstep reads up to ", kCheckpointFormatVersion, ".");
    // One flipped bit can raise the version, and the checkpoint before should then be used.
    if (!intact) return Damaged(path, "it does not match its checksum. It ", too_new);
    return BadInput(path.string(), ": ", too_new, " Use a newer one.");
  }
  if (!parsed.ok() || manifest.format_version() < 1)
    return CorruptionError(path.string(), ": is damaged. ", parsed.message());
  if (!intact) return Damaged(path, "it does not match its checksum.");
  return manifest;
}

absl::StatusOr<v1::Manifest> ReadWholeCheckpoint(Storage& storage, const fs::path& folder) {
  ASSIGN_OR_RETURN(v1::Manifest manifest, ReadManifest(storage, folder));
  for (const v1::Shard& shard : manifest.shards())
    RETURN_IF_ERROR(CheckShard(storage, folder, shard));
  return manifest;
}

absl::StatusOr<TensorStore> OpenShards(Storage& storage, const fs::path& folder,
                                       const v1::Manifest& manifest, Axis reader) {
  const auto shards = std::make_shared<CheckedShards>(storage, folder);
  TensorStore store([shards](const fs::path& file) { return shards->Open(file); });
  for (const v1::Shard& shard : manifest.shards()) {
    const absl::Status added = AddPieces(shards->Add(shard), folder / shard.file(), store);
    // The manifest's size and checksum say more plainly what is wrong.
    if (ClassOf(added) == ErrorClass::kCorruption)
      RETURN_IF_ERROR(CheckShard(storage, folder, shard));
    RETURN_IF_ERROR(added);
  }
  for (int shard = reader.index; shard < manifest.shards_size(); shard += reader.size)
    RETURN_IF_ERROR(shards->Open(folder / manifest.shards(shard).file()).status());
  return store;
}

absl::Status CheckComplaint(Storage& storage, const fs::path& folder, std::string_view complaint) {
  ASSIGN_OR_RETURN(const v1::Manifest manifest, ReadManifest(storage, folder));
  for (const v1::Shard& shard : manifest.shards()) {
    if (absl::StrContains(complaint, shard.file())) return CheckShard(storage, folder, shard);
  }
  // A complaint that names no file is of contents that have passed their checksums.
  return absl::StrContains(complaint, kManifestName) ? absl::OkStatus()
                                                     : CorruptionError(complaint);
}

absl::Status DeleteCheckpoint(Storage& storage, const fs::path& folder) {
  RETURN_IF_ERROR(storage.Remove(folder / kManifestName));
  return storage.RemoveFolder(folder);
}

}  // namespace lockstep
