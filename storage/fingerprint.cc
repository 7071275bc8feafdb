#include "storage/fingerprint.h"

#include <sys/stat.h>
#include <map>

#include "base/error.h"
#include "base/mutex.h"
#include "base/status_macros.h"
#include "storage/file_error.h"

namespace lockstep {
namespace {

struct Stamp {
  Stamp() = default;
  explicit Stamp(const struct stat& info)
      : bytes(info.st_size),
        modified(info.st_mtim.tv_sec * 1'000'000'000 + info.st_mtim.tv_nsec),
        changed(info.st_ctim.tv_sec * 1'000'000'000 + info.st_ctim.tv_nsec) {}

  bool operator==(const Stamp&) const = default;
  bool Matches(const v1::Fingerprint& fingerprint) const {
    return bytes == fingerprint.bytes() && modified == fingerprint.modified() &&
           changed == fingerprint.changed();
  }

  int64_t bytes = 0, modified = 0, changed = 0;
};

absl::StatusOr<Stamp> StampOf(const InputFile& file) {
  struct stat info = {};
  if (fstat(file.descriptor(), &info) != 0) return IoError(errno, file.path(), "be examined");
  return Stamp(info);
}

// The files that this process has read in full, such as a host's own copy of the data.
class CheckedFiles {
 public:
  static CheckedFiles& OfProcess() {
    static auto* const files = new CheckedFiles();
    return *files;
  }

  bool Has(const v1::Fingerprint& fingerprint, const Stamp& stamp) {
    const MutexLock lock(mutex_);
    const auto found = files_.find(fingerprint.path());
    return found != files_.end() && found->second == std::pair(stamp, fingerprint.crc32c());
  }
  void Add(const v1::Fingerprint& fingerprint, const Stamp& stamp) {
    const MutexLock lock(mutex_);
    files_[fingerprint.path()] = {stamp, fingerprint.crc32c()};
  }

 private:
  Mutex mutex_;
  std::map<std::string, std::pair<Stamp, uint32_t>> files_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<v1::Fingerprint> FingerprintOf(const InputFile& file,
                                              const ChunkInspector& inspect) {
  ASSIGN_OR_RETURN(const Stamp stamp, StampOf(file));
  v1::Fingerprint fingerprint;
  fingerprint.set_path(file.path().string());
  fingerprint.set_bytes(file.size());
  fingerprint.set_modified(stamp.modified);
  fingerprint.set_changed(stamp.changed);
  ASSIGN_OR_RETURN(const uint32_t crc32c, Crc32cOf(file, inspect));
  fingerprint.set_crc32c(crc32c);
  return fingerprint;
}

bool LooksUnchanged(const v1::Fingerprint& fingerprint) {
  struct stat info = {};
  return stat(fingerprint.path().c_str(), &info) == 0 && Stamp(info).Matches(fingerprint);
}

absl::Status ReadUnchanged(const InputFile& file, const v1::Fingerprint& fingerprint,
                           absl::FunctionRef<absl::Status()> read) {
  constexpr int kMostChecks = 3;
  for (int check = 0; check < kMostChecks; ++check) {
    // A write sets the times before the bytes, so times taken after the read vouch for it.
    absl::Status status = read();
    ASSIGN_OR_RETURN(const Stamp stamp, StampOf(file));
    if (stamp.bytes != fingerprint.bytes() || file.size() != fingerprint.bytes())
      return FileChanged(fingerprint.path());
    if (stamp.Matches(fingerprint) || CheckedFiles::OfProcess().Has(fingerprint, stamp))
      return status;
    ASSIGN_OR_RETURN(const uint32_t crc32c, Crc32cOf(file));
    if (crc32c != fingerprint.crc32c()) return FileChanged(fingerprint.path());
    CheckedFiles::OfProcess().Add(fingerprint, stamp);
  }
  return PassingError(fingerprint.path(), ": keeps changing while it is read. Leave it alone.");
}

absl::StatusOr<InputFile> OpenUnchanged(const v1::Fingerprint& fingerprint) {
  ASSIGN_OR_RETURN(InputFile file, InputFile::Open(fingerprint.path()));
  RETURN_IF_ERROR(ReadUnchanged(file, fingerprint, [] { return absl::OkStatus(); }));
  return file;
}

absl::Status FileChanged(const std::string& path) {
  return BadInput(path,
                  ": is not the file that the run began with. Restore it for every worker, or use "
                  "a new --run-dir.");
}

}  // namespace lockstep
