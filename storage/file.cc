#include "storage/file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>

#include "base/error.h"
#include "base/status_macros.h"
#include "storage/file_error.h"
#include "storage/local_storage.h"

namespace lockstep {

namespace fs = std::filesystem;

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

absl::StatusOr<InputFile> InputFile::Open(const fs::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  Descriptor fd(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info = {};
  if (fd.get() < 0 || fstat(fd.get(), &info) != 0) return LookupError(errno, path, "be read");
  if (!S_ISREG(info.st_mode)) {
    return BadInput(path.string(), ": is ", S_ISDIR(info.st_mode) ? "a folder" : "a pipe or device",
                    ". Name a regular file.");
  }
  return InputFile(path, std::move(fd), info.st_size);
}

absl::Status InputFile::Read(int64_t offset, std::span<char> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(fd_.get(), out.data(), out.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return IoError(errno, path_, "read");
    if (count == 0) {
      // Someone may be writing the file again. Whoever opens it next finds out if it has changed.
      return PassingError(path_.string(), ": has no byte ", offset, ": it was cut while in use");
    }
    offset += count;
    out = out.subspan(count);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadFile(const fs::path& path, int64_t max_bytes) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  return ReadAll(file, max_bytes);
}

absl::Status WriteFileAtomically(const fs::path& path, std::string_view contents) {
  ASSIGN_OR_RETURN(const std::unique_ptr<ObjectWriter> file,
                   LocalStorage().CreateInExistingFolder(path));
  RETURN_IF_ERROR(file->Append(contents));
  return file->Commit();
}

absl::Status CreateFolders(const fs::path& path) { return LocalStorage().CreateFolders(path); }

std::string_view NetworkFileSystemOf(const fs::path& path) {
  constexpr uint32_t kCifsMagic = 0xFF534D42;
  constexpr uint32_t kSmb2Magic = 0xFE534D42;
  struct statfs disk = {};
  if (statfs(path.c_str(), &disk) != 0) return "";
  const auto type = static_cast<uint32_t>(disk.f_type);
  if (type == NFS_SUPER_MAGIC) return "NFS";
  return type == kCifsMagic || type == kSmb2Magic ? "SMB" : "";
}

}  // namespace lockstep
