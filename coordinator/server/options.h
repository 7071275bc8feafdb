// What a coordinator is started with.
#pragma once

#include <string>
#include <vector>

#include "base/net.h"
#include "coordinator/record/run_folder.h"
#include "proto/job.pb.h"
#include "rpc/credentials.h"
#include "rpc/health.h"

namespace lockstep {

// These follow the flags of `lockstep-coordinator`, which docs/commands.md describes.
struct CoordinatorOptions {
  v1::ResolvedJob job;
  std::string job_file;  // With `overrides`, it has given `job`, unless that was the stored one.
  std::vector<std::string> overrides;
  RunFolder folder;
  HostPort listen;
  HostPort metrics_listen;
  ServerCredentials credentials;
  Health* health = nullptr;
  absl::Duration linger;
  absl::Duration lock_timeout;
  bool adopt_checkpoint = false;
  bool new_workers = false;
  bool one_host = false;
  int hosts = 0;
};

}  // namespace lockstep
