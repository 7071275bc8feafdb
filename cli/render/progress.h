// The progress that `lockstep train` shows while a run goes on.
#pragma once

#include <cstdint>
#include <ostream>
#include <string>
#include <string_view>

#include "proto/record.pb.h"

namespace lockstep {

// Returns how many characters fit on a line of stdout without wrapping, or 0 if stdout is not a
// terminal that can redraw a line.
size_t LiveLineWidth();

// Prints a line for the first step, each twentieth of the run, each skipped step, and at least one
// every half minute. On a terminal, a "live line" below them is redrawn to show the newest step.
class Progress {
 public:
  // Steps go to `steps`, and messages to `messages`. Both streams must outlive this object.
  Progress(std::ostream& steps, std::ostream& messages) : steps_(steps), messages_(messages) {}
  ~Progress() { ClearLiveLine(); }

  void SetTotalSteps(int64_t steps) { total_steps_ = steps; }
  // The lines then show the epoch. 0 leaves it out.
  void SetBatchesPerEpoch(double batches) { batches_per_epoch_ = batches; }
  void OnStep(const v1::StepRecord& step);
  void OnMessage(std::string_view line);

  // Cuts the live line to `width`, since a line that wraps cannot be redrawn. A width of 0 draws
  // nothing.
  void DrawLiveLine(size_t width);

 private:
  void ClearLiveLine();

  std::ostream& steps_;
  std::ostream& messages_;
  int64_t total_steps_ = 0;
  double batches_per_epoch_ = 0;
  std::string status_;  // The line for the newest step.
  bool live_line_shown_ = false;
  double seconds_per_step_ = 0;   // A moving average, for the rate and the time left.
  double seconds_unprinted_ = 0;  // The time that the steps since the last line took.
  int64_t steps_seen_ = 0;
};

}  // namespace lockstep
