#include "kernels/cpu/team.h"

#include <omp.h>

#include "absl/strings/str_cat.h"

namespace lockstep::cpu {

Team::Team(int threads, Tensor workspace)
    : threads_(threads),
      workspace_(static_cast<float*>(workspace.data())),
      floats_per_thread_(workspace.bytes() / WorkspaceBytes(threads, 1) * Scratch::Footprint(1)) {}

absl::Status Team::Require(int64_t floats) const {
  if (floats <= floats_per_thread_) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("an op needs ", WorkspaceBytes(threads_, floats),
                                          " bytes of workspace, and the stream has ",
                                          WorkspaceBytes(threads_, floats_per_thread_)));
}

Scratch Team::ScratchOf(int thread) const {
  return Scratch(std::span(workspace_ + thread * floats_per_thread_, floats_per_thread_));
}

void Team::ForEachTask(int64_t tasks, absl::FunctionRef<void(int64_t, Scratch)> run) const {
  if (threads_ == 1 || tasks == 1) {
    for (int64_t task = 0; task < tasks; ++task) run(task, ScratchOf(0));
    return;
  }
#pragma omp parallel for num_threads(threads_) schedule(dynamic)
  for (int64_t task = 0; task < tasks; ++task) run(task, ScratchOf(omp_get_thread_num()));
}

void Team::ForEachRange(int64_t size, int64_t grain,
                        absl::FunctionRef<void(int64_t, int64_t)> run) const {
  ForEachTask(CeilDiv(size, grain), [&](int64_t task, Scratch) {
    run(task * grain, std::min(grain, size - task * grain));
  });
}

void Team::ForEachRow(const Tensor& tensor, absl::FunctionRef<void(int64_t)> run) const {
  const int64_t grain = CeilDiv(kElementsPerTask, std::max<int64_t>(tensor.cols(), 1));
  ForEachRange(tensor.rows(), grain, [&](int64_t first, int64_t count) {
    for (int64_t row = first; row < first + count; ++row) run(row);
  });
}

}  // namespace lockstep::cpu
