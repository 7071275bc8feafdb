// Runs the op suite on each instruction set that this CPU has, and with oneDNN's 16-bit products.
#include "hwy/highway.h"
#include "hwy/targets.h"
#include "kernels/cpu/device.h"
#include "kernels/cpu/native.h"
#include "kernels/testing/op_fixture.h"

namespace lockstep {
namespace {

std::vector<Backend> InstructionSets() {
  std::vector<Backend> backends;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    backends.push_back({hwy::TargetName(target), [target] {
                          hwy::SetSupportedTargetsForTest(target);
                          cpu::SetNativeProductsForTest(false);
                          return cpu::NewDevice(/*threads=*/2);
                        }});
  }
  backends.push_back({"oneDNN", [] {
                        hwy::SetSupportedTargetsForTest(0);
                        cpu::SetNativeProductsForTest(true);
                        return cpu::NewDevice(/*threads=*/2);
                      }});
#ifdef __OPTIMIZE__
  backends.front().fast = backends.back().fast = true;
#endif
  return backends;
}

INSTANTIATE_TEST_SUITE_P(Cpu, OpTest,
                         testing::Combine(testing::ValuesIn(InstructionSets()),
                                          OpTest::Precisions()),
                         OpTest::Name);

}  // namespace
}  // namespace lockstep
