#include "checkpoint/manifest.h"

#include "absl/crc/crc32c.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "google/protobuf/util/json_util.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
namespace json = google::protobuf::json;

constexpr int64_t kMaxManifestBytes = 64 << 20;

// A manifest starts with this: the brace, and then the checksum of all the bytes that follow.
std::string Opening(std::string_view rest) {
  return absl::StrFormat("{\n \"crc32c\": \"%08x\",",
                         static_cast<uint32_t>(absl::ComputeCrc32c(rest)));
}

absl::Status CheckShard(const fs::path& folder, const v1::Shard& shard) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(folder / shard.file()));
  if (file.size() != shard.bytes()) {
    return BadInput(file.path().string(), ": is damaged: it has ", file.size(),
                    " bytes, and was written with ", shard.bytes(), ".");
  }
  ASSIGN_OR_RETURN(const uint32_t crc32c, Crc32cOf(file));
  if (crc32c == shard.crc32c()) return absl::OkStatus();
  return BadInput(file.path().string(), ": is damaged: its checksum differs from the manifest's.");
}

absl::Status AddPieces(const fs::path& path, TensorStore& store) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  ASSIGN_OR_RETURN(const std::vector<safetensors::Entry> entries, safetensors::ReadHeader(file));
  for (const safetensors::Entry& entry : entries) {
    const std::vector<std::string> parts = absl::StrSplit(entry.name, absl::ByAnyChar("@,"));
    uint32_t row = 0;
    uint32_t col = 0;
    if (parts.size() != 3 || !absl::SimpleAtoi(parts[1], &row) ||
        !absl::SimpleAtoi(parts[2], &col) || entry.shape.size() != 2 || entry.dtype != "F32") {
      return BadInput(path.string(), ": is damaged: ", entry.name, " is not a piece of a tensor.");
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

absl::Status WriteManifest(const fs::path& folder, v1::Manifest manifest) {
  manifest.set_format_version(kCheckpointFormatVersion);
  std::string text;
  RETURN_IF_ERROR(json::MessageToJsonString(manifest, &text,
                                            {.add_whitespace = true,
                                             .always_print_fields_with_no_presence = true,
                                             .preserve_proto_field_names = true}));
  text.erase(0, 1);
  return WriteFileAtomically(folder / kManifestName, Opening(text) + text);
}

absl::StatusOr<v1::Manifest> ReadManifest(const fs::path& folder) {
  const fs::path path = folder / kManifestName;
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxManifestBytes));
  v1::Manifest manifest;
  const absl::Status parsed =
      json::JsonStringToMessage(text, &manifest, {.ignore_unknown_fields = true});
  if (manifest.format_version() > kCheckpointFormatVersion) {
    return BadInput(path.string(), ": has format version ", manifest.format_version(),
                    ", and this Lockstep reads up to ", kCheckpointFormatVersion,
                    ". Use a newer one.");
  }
  if (!parsed.ok() || manifest.format_version() < 1)
    return BadInput(path.string(), ": is damaged. ", parsed.message());
  if (!text.starts_with(
          Opening(std::string_view(text).substr(std::min(Opening("").size(), text.size())))))
    return BadInput(path.string(), ": is damaged: it does not match its checksum.");
  return manifest;
}

absl::StatusOr<v1::Manifest> ReadWholeCheckpoint(const fs::path& folder, Axis reader) {
  ASSIGN_OR_RETURN(v1::Manifest manifest, ReadManifest(folder));
  for (int turn = reader.index; turn < manifest.shards_size(); turn += reader.size)
    RETURN_IF_ERROR(CheckShard(folder, manifest.shards(turn)));
  return manifest;
}

absl::StatusOr<TensorStore> OpenShards(const fs::path& folder, const v1::Manifest& manifest) {
  TensorStore store;
  for (const v1::Shard& shard : manifest.shards()) {
    absl::Status added = AddPieces(folder / shard.file(), store);
    if (added.ok()) continue;
    // The rank that checks this shard may report later. The cause must not depend on who is first.
    RETURN_IF_ERROR(CheckShard(folder, shard));
    return added;
  }
  return store;
}

}  // namespace lockstep
