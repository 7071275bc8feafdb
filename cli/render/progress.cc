#include "cli/render/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/text.h"
#include "coordinator/core/decide.h"
#include "coordinator/core/rows.h"

namespace lockstep {
namespace {

constexpr int kLinesPerRun = 20;
constexpr double kLongestSilenceSeconds = 30;
constexpr int64_t kAveragedSteps = 20;

std::string FormatClock(double seconds) {
  const int64_t whole = std::llround(seconds);
  return whole < 3600 ? absl::StrFormat("%d:%02d", whole / 60, whole % 60)
                      : absl::StrFormat("%d:%02d:%02d", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace

size_t LiveLineWidth() {
  const char* kind = std::getenv("TERM");
  if (isatty(STDOUT_FILENO) == 0 || (kind != nullptr && std::string_view(kind) == "dumb")) return 0;
  winsize window = {};
  const bool known = ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0;
  return known ? window.ws_col - 1 : std::numeric_limits<size_t>::max();
}

void Progress::OnStep(const v1::StepRecord& step) {
  const v1::Decision& decision = step.decision();
  seconds_per_step_ +=
      (step.seconds() - seconds_per_step_) / std::min(++steps_seen_, kAveragedSteps);
  seconds_unprinted_ += step.seconds();
  const std::string count =
      absl::StrFormat("step %*d/%d", static_cast<int>(std::to_string(total_steps_).size()),
                      decision.step(), total_steps_);
  const std::string epoch =
      batches_per_epoch_ > 0 ? absl::StrFormat("  epoch %.2f", BatchOf(step) / batches_per_epoch_)
                             : "";
  status_ = absl::StrFormat("%s%s  loss %.4f  scale %.10g  skips %d  %.0f tokens/s  %s left", count,
                            epoch, step.loss(), decision.loss_scale(),
                            decision.step() - decision.adam_count(),
                            step.tokens() / std::max(seconds_per_step_, 1e-9),
                            FormatClock((total_steps_ - decision.step()) * seconds_per_step_));

  if (!decision.apply()) {
    ClearLiveLine();
    steps_ << absl::StrFormat("%s  skipped at scale %.10g: %s\n", count, decision.loss_scale(),
                              DescribeSkip(step));
  }
  if (steps_seen_ == 1 || decision.step() == total_steps_ ||
      seconds_unprinted_ >= kLongestSilenceSeconds ||
      decision.step() % std::max<int64_t>(total_steps_ / kLinesPerRun, 1) == 0) {
    ClearLiveLine();
    steps_ << status_ << "\n";
    seconds_unprinted_ = 0;
  }
  steps_.flush();
}

void Progress::OnMessage(std::string_view line) {
  ClearLiveLine();
  messages_ << Printable(line) << "\n";
}

void Progress::DrawLiveLine(size_t width) {
  if (width == 0 || status_.empty()) return;
  steps_ << "\r" << status_.substr(0, width) << "\x1b[K" << std::flush;
  live_line_shown_ = true;
}

void Progress::ClearLiveLine() {
  if (std::exchange(live_line_shown_, false)) steps_ << "\r\x1b[K" << std::flush;
}

}  // namespace lockstep
