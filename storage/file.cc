#include "storage/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "storage/crc32c.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

std::string LastError() { return std::generic_category().message(errno); }

absl::Status Cannot(std::string_view verb, const fs::path& path) {
  return absl::UnavailableError(absl::StrCat(path.string(), ": cannot ", verb, ": ", LastError()));
}

fs::path PartialPath(const fs::path& path) { return path.string() + ".partial"; }

absl::Status SyncFolderOf(const fs::path& path) {
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  const Descriptor fd(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  return fd.get() >= 0 && fsync(fd.get()) == 0 ? absl::OkStatus() : Cannot("sync", folder);
}

}  // namespace

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

absl::StatusOr<InputFile> InputFile::Open(const fs::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  Descriptor fd(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info = {};
  if (fd.get() < 0 || fstat(fd.get(), &info) != 0) {
    return BadInput(path.string(), ": cannot be read: ", LastError(), ". Check the path.");
  }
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
    if (count < 0) return Cannot("read", path_);
    if (count == 0) {
      return absl::DataLossError(
          absl::StrCat(path_.string(), ": has no byte ", offset, ": it was cut while in use"));
    }
    offset += count;
    out = out.subspan(count);
  }
  return absl::OkStatus();
}

absl::StatusOr<OutputFile> OutputFile::Create(const fs::path& path) {
  Descriptor fd(open(PartialPath(path).c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (fd.get() < 0) return Cannot("create", path);
  return OutputFile(path, std::move(fd));
}

OutputFile::~OutputFile() {
  if (fd_.get() >= 0) unlink(PartialPath(path_).c_str());
}

absl::Status OutputFile::Append(std::string_view bytes) {
  crc32c_ = ExtendCrc(crc32c_, bytes);
  while (!bytes.empty()) {
    const ssize_t count = write(fd_.get(), bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return Cannot("write", path_);
    size_ += count;
    bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::Status OutputFile::Commit() {
  if (fsync(fd_.get()) != 0) return Cannot("sync", path_);
  if (rename(PartialPath(path_).c_str(), path_.c_str()) != 0) return Cannot("create", path_);
  fd_ = Descriptor();
  return SyncFolderOf(path_);
}

absl::StatusOr<std::string> ReadFile(const fs::path& path, int64_t max_bytes) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  if (file.size() > max_bytes) {
    return BadInput(path.string(), ": has ", file.size(), " bytes, and the limit is ", max_bytes,
                    ". Check that it is the right file.");
  }
  std::string contents(file.size(), '\0');
  RETURN_IF_ERROR(file.Read(0, contents));
  return contents;
}

absl::Status WriteFileAtomically(const fs::path& path, std::string_view contents) {
  ASSIGN_OR_RETURN(OutputFile file, OutputFile::Create(path));
  RETURN_IF_ERROR(file.Append(contents));
  return file.Commit();
}

absl::Status CreateFolders(const fs::path& path) {
  std::error_code ignored;
  if (path.empty() || fs::is_directory(path, ignored)) return absl::OkStatus();
  RETURN_IF_ERROR(CreateFolders(path.parent_path()));
  if (mkdir(path.c_str(), 0777) != 0) {
    // Another process may have just made it.
    const absl::Status failure = Cannot("create the folder", path);
    if (!fs::is_directory(path, ignored)) return failure;
  }
  return SyncFolderOf(path);
}

absl::StatusOr<uint32_t> Crc32cOf(const InputFile& file, const ChunkInspector& inspect) {
  constexpr int64_t kChunkBytes = 1 << 20;
  std::string chunk;
  uint32_t crc = 0;
  for (int64_t offset = 0; offset < file.size(); offset += kChunkBytes) {
    chunk.resize(std::min(kChunkBytes, file.size() - offset));
    RETURN_IF_ERROR(file.Read(offset, chunk));
    if (inspect) RETURN_IF_ERROR(inspect(offset, chunk));
    crc = ExtendCrc(crc, chunk);
  }
  return crc;
}

}  // namespace lockstep
