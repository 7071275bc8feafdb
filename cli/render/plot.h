// A run's loss, loss scale and gradient norm, as an SVG picture.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "proto/record.pb.h"

namespace lockstep {

// It keeps the extremes of each column of pixels, so its size is fixed, and no spike or skip is
// lost.
class Plot {
 public:
  Plot(int64_t last_step, double clip_norm);

  void Add(const v1::StepRecord& step);  // Those after the last step are passed over.
  std::string ToSvg() const;

 private:
  struct Extremes {
    double first = 0, low = std::numeric_limits<double>::infinity(), high = -low, last = 0;

    void Add(double value);
    bool empty() const { return low > high; }
  };
  struct Column {
    int64_t step = 0;
    Extremes loss, scale, skipped_scale, norm;  // The last three are logarithms.
  };
  class Panel;

  const int64_t last_step_;
  const double clip_norm_;
  std::vector<Column> columns_;
  int64_t skips_ = 0;
};

}  // namespace lockstep
