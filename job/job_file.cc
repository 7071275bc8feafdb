#include "job/job_file.h"

#include "absl/log/check.h"
#include "base/status_macros.h"
#include "job/job_rules.h"
#include "storage/file.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxJobFileBytes = 1 << 20;

constexpr char kDefaults[] = R"(
data: {sequence_length: 256, shuffle: true}
batch: {global: 8, micro: auto}
seed: 0
device: auto
deterministic: true
attention: auto
gelu: auto
precision: bf16
gradient_dtype: fp32
loss_scale: {policy: auto, initial: 65536, growth_factor: 2, backoff_factor: 0.5,
             growth_interval: 2000, hysteresis: 2, min: 1, max: 4294967296, halt_after: 10}
optimizer: {lr: 3.0e-4, min_lr: 0, schedule: cosine, warmup_steps: 0, betas: [0.9, 0.95],
            eps: 1.0e-8, weight_decay: 0.1, clip_norm: 1.0}
parallel: {tensor: 1, pipeline: 1, data: 1, zero: 0, recompute: false}
threads: auto
checkpoint: {every_steps: 500, keep: 3}
validation: {every_steps: 500, batches: 50}
audit: {every_steps: 500}
faults: {heartbeat_timeout: 10s, step_timeout: 10m, coordinator_outage: 10m, grace_period: 25s,
         max_restarts: 10}
)";

}  // namespace

v1::JobSpec DefaultJobSpec() {
  v1::JobSpec spec;
  Places unused;
  CHECK_OK(MergeYaml(kDefaults, "defaults", spec, unused));
  return spec;
}

absl::StatusOr<JobFile> LoadJobFile(const std::filesystem::path& path,
                                    std::span<const std::string> overrides) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxJobFileBytes));
  JobFile job = {DefaultJobSpec(), Places(path), std::filesystem::absolute(path).parent_path()};
  RETURN_IF_ERROR(MergeYaml(text, path, job.spec, job.places));
  for (const std::string& assignment : overrides) {
    RETURN_IF_ERROR(MergeOverride(assignment, job.spec, job.places));
  }
  RETURN_IF_ERROR(CheckJobRules(job.spec, job.places));
  return job;
}

}  // namespace lockstep
