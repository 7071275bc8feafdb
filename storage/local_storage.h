// The files that this host sees, network mounts included.
#pragma once

#include "storage/file_storage.h"
#include "storage/file_system.h"

namespace lockstep {

// Both objects are thread-safe, and are never destroyed.
FileSystem& LocalFileSystem();
FileStorage& LocalStorage();

}  // namespace lockstep
