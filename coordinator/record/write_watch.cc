#include "coordinator/record/write_watch.h"

#include <sys/stat.h>

namespace lockstep {

WriteWatch::WriteWatch(const std::filesystem::path& record)
    : files_{{{record}, {record.native() + "-wal"}}} {
  AfterWriting();
}

bool WriteWatch::Disturbed() {
  Look(/*have_written=*/false);
  return disturbed_;
}

// SQLite shrinks neither file while it has them open.
void WriteWatch::Look(bool have_written) {
  for (File& file : files_) {
    struct stat now = {};
    if (stat(file.path.c_str(), &now) != 0) continue;
    const std::pair<int64_t, int64_t> modified = {now.st_mtim.tv_sec, now.st_mtim.tv_nsec};
    disturbed_ |= now.st_size < file.size || (!have_written && modified != file.modified);
    file.size = now.st_size;
    file.modified = modified;
  }
}

}  // namespace lockstep
