#include "storage/fingerprint.h"

#include <sys/stat.h>

#include "base/error.h"
#include "base/status_macros.h"

namespace lockstep {
namespace {

int64_t Modified(const InputFile& file) {
  struct stat info = {};
  stat(file.path().c_str(), &info);
  return info.st_mtim.tv_sec * 1'000'000'000 + info.st_mtim.tv_nsec;
}

}  // namespace

absl::StatusOr<v1::Fingerprint> FingerprintOf(const InputFile& file,
                                              const ChunkInspector& inspect) {
  v1::Fingerprint fingerprint;
  fingerprint.set_path(file.path().string());
  fingerprint.set_bytes(file.size());
  fingerprint.set_modified(Modified(file));
  ASSIGN_OR_RETURN(const uint32_t crc32c, Crc32cOf(file, inspect));
  fingerprint.set_crc32c(crc32c);
  return fingerprint;
}

absl::StatusOr<InputFile> OpenUnchanged(const v1::Fingerprint& fingerprint) {
  ASSIGN_OR_RETURN(InputFile file, InputFile::Open(fingerprint.path()));
  if (file.size() != fingerprint.bytes()) return FileChanged(fingerprint.path());
  if (Modified(file) == fingerprint.modified()) return file;
  ASSIGN_OR_RETURN(const uint32_t crc32c, Crc32cOf(file));
  if (crc32c != fingerprint.crc32c()) return FileChanged(fingerprint.path());
  return file;
}

absl::Status FileChanged(const std::string& path) {
  return BadInput(path,
                  ": is not the file that the run began with. Restore it for every worker, or use "
                  "a new --run-dir.");
}

}  // namespace lockstep
