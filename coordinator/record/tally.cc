#include "coordinator/record/tally.h"

#include <unistd.h>

#include <tuple>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace lockstep {

void WriteTally(const Descriptor& lock, const v1::RunState& state) {
  const std::string line = absl::StrFormat("%019d\n", state.totals().steps());
  std::ignore = pwrite(lock.get(), line.data(), line.size(), 0);
}

int64_t ReadTally(const RunFolder& folder) {
  constexpr int64_t kMostBytes = 32;
  int64_t tally = 0;
  return absl::SimpleAtoi(ReadFile(folder.lock(), kMostBytes).value_or(""), &tally) ? tally : 0;
}

std::string DescribeLostSteps(const RunFolder& folder, int64_t tally, const v1::RunState& state) {
  if (tally <= state.totals().steps()) return "";
  return absl::StrCat(folder.record().string(), ": has lost its last ",
                      tally - state.totals().steps(), " of ", tally,
                      " steps, since it or its log was damaged, deleted or replaced");
}

}  // namespace lockstep
