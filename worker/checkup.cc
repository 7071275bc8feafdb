#include "worker/checkup.h"

#include "base/status_macros.h"
#include "checkpoint/checkpoint_storage.h"
#include "checkpoint/mark.h"
#include "job/job_file.h"
#include "kernels/cuda/device.h"
#include "kernels/errors.h"
#include "storage/fingerprint.h"
#include "worker/backend.h"
#include "worker/read_input.h"
#include "worker/state/model_state.h"

namespace lockstep {
namespace {

absl::Status CheckData(const v1::ResolvedJob& job, absl::FunctionRef<void()> on_file) {
  for (const auto* files : {&job.train_files(), &job.validation_files()}) {
    for (const v1::Fingerprint& file : *files) {
      RETURN_IF_ERROR(OpenUnchanged(file).status());
      if (file.has_mask()) RETURN_IF_ERROR(OpenUnchanged(file.mask()).status());
      if (file.has_index()) RETURN_IF_ERROR(OpenUnchanged(file.index()).status());
      on_file();
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<uint32_t> CheckStorage(const std::filesystem::path& mark,
                                      const v1::FaultSpec& faults) {
  constexpr int64_t kMostMarkBytes = 1 << 20;
  if (mark.empty()) return 0;
  const std::unique_ptr<Storage> storage = CheckpointStorage(mark, faults);
  RETURN_IF_ERROR(RequireMark(*storage, mark));
  ASSIGN_OR_RETURN(const std::unique_ptr<ObjectReader> readable, storage->Open(mark));
  RETURN_IF_ERROR(ReadAll(*readable, kMostMarkBytes).status());
  absl::StatusOr<uint32_t> probe = LeaveProbe(*storage, mark);
  // A full disk costs checkpoints, but the run can still load one and go on.
  return IsPassing(probe.status()) ? 0 : probe;
}

}  // namespace

absl::StatusOr<bool> CheckDevice(const v1::JobSpec& spec) {
  if (spec.device() == v1::DEVICE_CPU) return false;
  const absl::Status listed = cuda::ListGpus(0, DTypeOf(spec.precision())).status();
  RETURN_IF_ERROR(IsNoGpu(listed) ? RefuseCpu(spec, listed.message()) : listed);
  return listed.ok();
}

absl::StatusOr<uint32_t> CheckFiles(const v1::Checkup& checkup, absl::FunctionRef<void()> on_file) {
  const v1::FaultSpec& faults = checkup.job().spec().faults();
  RETURN_IF_ERROR(
      ReadInput(RetryPatience(faults), [&] { return CheckData(checkup.job(), on_file); }));
  return ReadInput(RetryPatience(faults),
                   [&] { return CheckStorage(checkup.storage_mark(), faults); });
}

}  // namespace lockstep
