// Storage on Amazon S3, or on any server that speaks its protocol.
#pragma once

#include "storage/storage.h"

namespace lockstep {

// Its paths are s3://bucket/key. AWS's usual environment gives the endpoint, the region and the
// credentials. It lasts as long as the process.
Storage& S3Storage();

}  // namespace lockstep
