// What `lockstep train` shows.
#pragma once

#include <cstdint>
#include <string>

#include "proto/record.pb.h"

namespace lockstep {

// Prints a line for the first step, each twentieth of the run, each skip, and at least one every
// half minute. On a terminal, a live line below them always shows the newest step.
class Progress {
 public:
  Progress();
  ~Progress() { ClearLiveLine(); }

  void SetTotalSteps(int64_t steps) { total_steps_ = steps; }
  void OnStep(const v1::StepRecord& step);

  // Passes on a line from a daemon, to stderr.
  void OnMessage(std::string_view line);

  void DrawLiveLine();

 private:
  void ClearLiveLine();

  const bool terminal_;
  int64_t total_steps_ = 0;
  std::string status_;
  bool live_line_shown_ = false;
  double seconds_per_step_ = 0;  // A moving average.
  double seconds_unprinted_ = 0;
  int64_t steps_seen_ = 0;
};

}  // namespace lockstep
