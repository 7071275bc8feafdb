// What the benchmarks' programs share: a clock, counts in, and seconds out.
#pragma once

#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "base/error.h"

namespace lockstep {

class Stopwatch {
 public:
  // Seconds since the last lap, or since construction.
  double Lap() {
    const auto before = std::exchange(last_, std::chrono::steady_clock::now());
    return std::chrono::duration<double>(last_ - before).count();
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

inline absl::StatusOr<int> CountIn(const std::string& word) {
  int count = 0;
  if (absl::SimpleAtoi(word, &count) && count >= 0) return count;
  return BadInput("\"", word, "\" is not a whole number");
}

inline std::string JsonList(const std::vector<double>& values) {
  return "[" + absl::StrJoin(values, ", ") + "]";
}

}  // namespace lockstep
