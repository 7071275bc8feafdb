// A run's loss, loss scale and gradient norm, as an SVG picture.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "proto/record.pb.h"

namespace lockstep {

// A Plot keeps only the extremes of each column of pixels. Its memory and its picture therefore do
// not grow with the run, and no spike or skipped step is lost.
class Plot {
 public:
  // The horizontal axis ends at `last_step`. A `clip_norm` of 0 means that nothing is clipped.
  Plot(int64_t last_step, double clip_norm);

  // Steps must come in order. A live run may have passed `last_step`, and those steps are ignored.
  void Add(const v1::StepRecord& step);
  std::string ToSvg() const;

 private:
  // The finite values of one series that fall in one column.
  struct Extremes {
    double first = 0, low = std::numeric_limits<double>::infinity(), high = -low, last = 0;

    void Add(double value);
    bool empty() const { return low > high; }
  };
  struct Column {
    int64_t step = 0;  // The newest step in the column.
    Extremes loss;
    Extremes scale, skipped_scale;  // These hold log2 of the loss scale.
    Extremes norm;                  // This holds log10 of the gradient norm.
  };
  class Panel;

  const int64_t last_step_;
  const double clip_norm_;
  std::vector<Column> columns_;
  int64_t skips_ = 0;
};

}  // namespace lockstep
