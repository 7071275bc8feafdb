// The losses, loss scale, gradient norm and learning rate of some runs, as an SVG picture.
#pragma once

#include <cstdint>
#include <limits>
#include <set>
#include <string>
#include <vector>

#include "proto/record.pb.h"

namespace lockstep {

// A Plot keeps only the extremes of each column of pixels. Its memory and its picture therefore do
// not grow with the run, and no spike or skipped step is lost.
class Plot {
 public:
  static constexpr size_t kMostRuns = 8;

  // The horizontal axis ends at `last_step`. A `clip_norm` of 0 means that nothing is clipped.
  Plot(int64_t last_step, double clip_norm);

  // What is added from now on is of another run, with this name in the legend. A plot of one run
  // needs no call.
  void BeginRun(std::string name);

  // Steps must come in order. A live run may have passed `last_step`, and those steps are ignored.
  void Add(const v1::StepRecord& step);
  // Marks a diagnosis or a rollback, and ignores other events.
  void Add(const v1::Event& event);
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
    Extremes loss, validation_loss, learning_rate;
    Extremes scale, skipped_scale;  // These hold log2 of the loss scale.
    Extremes norm;                  // This holds log10 of the gradient norm.
    bool spike = false;
    std::set<v1::Diagnosis> diagnoses;
    bool rollback = false;
  };
  struct Run {
    std::string name;
    std::vector<Column> columns;
  };
  class Panel;

  Column& ColumnOf(int64_t step);
  void DrawLosses(std::string& svg) const;
  void DrawScale(std::string& svg) const;
  void DrawNorm(std::string& svg) const;
  void DrawLegend(std::string& svg) const;

  const int64_t last_step_;
  const double clip_norm_;
  std::vector<Run> runs_;
  int64_t skips_ = 0;
};

}  // namespace lockstep
