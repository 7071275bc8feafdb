#include "checkpoint/checkpoint_storage.h"

#include "job/job_file.h"
#include "storage/address.h"
#include "storage/local_storage.h"
#include "storage/s3_storage.h"
#include "storage/timed_storage.h"

namespace lockstep {

std::unique_ptr<Storage> CheckpointStorage(const std::filesystem::path& path,
                                           const v1::FaultSpec& faults) {
  return WithDeadlines(IsS3Address(path.native()) ? S3Storage() : LocalStorage(),
                       StoragePatience(faults));
}

}  // namespace lockstep
