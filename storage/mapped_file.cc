#include "storage/mapped_file.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>

#include "base/status_macros.h"

namespace lockstep {

absl::StatusOr<MappedFile> MappedFile::Open(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(InputFile file, InputFile::Open(path));
  const size_t size = file.size();
  void* bytes = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (bytes == MAP_FAILED) return MappedFile(std::move(file), nullptr);
  madvise(bytes, size, MADV_RANDOM);
  return MappedFile(std::move(file),
                    {static_cast<char*>(bytes), [size](char* start) { munmap(start, size); }});
}

absl::Status MappedFile::Read(int64_t offset, std::span<char> out) const {
  // Touching a mapped page beyond the end of a file that has shrunk raises SIGBUS. A plain read
  // returns an error instead.
  struct stat now = {};
  const int64_t end = offset + std::ssize(out);
  if (bytes_ == nullptr || fstat(file_.descriptor(), &now) != 0 ||
      end > std::min<int64_t>(now.st_size, size()))
    return file_.Read(offset, out);
  std::copy_n(bytes_.get() + offset, out.size(), out.data());
  // Drop the pages from this process again. A page fault also maps the pages around it, and the
  // kernel frees a page table only when all 2 MiB that it covers are dropped, hence the margins.
  constexpr int64_t kStretch = 2 << 20;
  const int64_t first = std::max<int64_t>(offset / kStretch - 1, 0) * kStretch;
  madvise(bytes_.get() + first, std::min(end + kStretch, size()) - first, MADV_DONTNEED);
  return absl::OkStatus();
}

}  // namespace lockstep
