#include "kernels/cpu/device.h"

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "hwy/per_target.h"
#include "hwy/targets.h"
#include "kernels/cpu/gemm.h"
#include "kernels/cpu/kernels.h"

namespace lockstep::cpu {
namespace {

class CpuStream final : public Stream {
 public:
  explicit CpuStream(Team team) : team_(team) {}

  void Run(const Op& op) override {
    if (status().ok()) Fail(std::visit([&](const auto& one) { return cpu::Run(one, team_); }, op));
  }

  // Work is done as it is queued, so there is never any to wait for.
  void Record(Event&) override {}
  void WaitFor(const Event&) override {}
  absl::Status Wait(absl::Time) override { return status(); }

 private:
  Team team_;
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads) : threads_(threads) {}

  std::string Description() const override {
    return absl::StrCat("cpu (", hwy::TargetName(hwy::DispatchedTarget()), ", ", threads_,
                        threads_ == 1 ? " thread)" : " threads)");
  }

  absl::StatusOr<Buffer> Allocate(int64_t bytes, Memory) override {
    // Huge pages spare the optimizer's passes and the GEMMs' strided reads most TLB misses.
    constexpr int64_t kHugePage = 2 << 20;
    const bool large = bytes >= kHugePage;
    void* memory = nullptr;
    if (posix_memalign(&memory, large ? kHugePage : kAlignment, std::max<int64_t>(bytes, 1)) != 0) {
      return absl::ResourceExhaustedError(
          absl::StrCat("out of memory, asking for ", bytes, " bytes"));
    }
    if (large) madvise(memory, bytes, MADV_HUGEPAGE);
    return Buffer(memory, std::free);
  }

  int64_t WorkspaceBytes(const Workload& workload) const override {
    return Team::WorkspaceBytes(threads_,
                                std::max({workload.sequences > 0 ? TiledProduct::kScratch : 0,
                                          AttentionScratch(workload.length, workload.head_width),
                                          ScanScratch(workload.largest_scan)}));
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream(Tensor workspace) override {
    return std::make_unique<CpuStream>(Team(threads_, workspace));
  }

  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override { return std::make_unique<Event>(); }

 private:
  int threads_;
};

}  // namespace

std::unique_ptr<Device> NewDevice(int threads) { return std::make_unique<CpuDevice>(threads); }

int UsableCores() {
  cpu_set_t mask;
  int64_t cores = sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : 1;
  int64_t quota = 0;
  int64_t period = 0;
  // The quota reads "max" where there is none.
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    cores = std::clamp<int64_t>(quota / period, 1, cores);
  }
  return static_cast<int>(cores);
}

}  // namespace lockstep::cpu
