// Storage whose calls return even when the disk or the server behind it hangs.
#pragma once

#include <memory>

#include "absl/time/time.h"
#include "storage/storage.h"

namespace lockstep {

// Nothing can wake a thread that waits for a frozen mount. So each call runs on a thread of its
// own, and one that outlasts `patience` is left behind and gives a passing error that names the
// path. It may still take effect later. A commit and the removal of a folder get more time, since
// theirs grows with the data.
//
// `inner` must outlive any call that was left behind.
std::unique_ptr<Storage> WithDeadlines(Storage& inner, absl::Duration patience);

}  // namespace lockstep
