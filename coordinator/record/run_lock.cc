#include "coordinator/record/run_lock.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>

#include "base/error.h"
#include "storage/file_error.h"

namespace lockstep {

absl::StatusOr<std::optional<RunLock>> TryToLock(const RunFolder& folder) {
  RunLock taken;
  taken.gate = Descriptor(open(folder.path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  flock(taken.gate.get(), LOCK_EX);  // Where a folder cannot be locked, the gate is always open.
  taken.lock = Descriptor(open(folder.lock().c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (taken.lock.get() < 0 && errno == EACCES)
    return BadInput(IoError(errno, folder.lock(), "be written").message());
  if (taken.lock.get() >= 0 && flock(taken.lock.get(), LOCK_EX | LOCK_NB) == 0) return taken;
  if (errno == EWOULDBLOCK) return std::nullopt;
  return absl::ErrnoToStatus(errno, folder.lock().string());
}

}  // namespace lockstep
