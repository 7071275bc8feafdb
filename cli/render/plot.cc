#include "cli/render/plot.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "coordinator/core/names.h"

namespace lockstep {
namespace {

// The margins and the size of a panel, in pixels.
constexpr int kLeft = 88, kWidth = 720, kRight = 24;
constexpr int kTitle = 30, kHeight = 130, kBottom = 44;
constexpr int kPanels = 4, kLegendLine = 18;
constexpr char kAlarm[] = "#d1242f", kSpike[] = "#bf8700", kGrid[] = "#e4e7eb", kText[] = "#24292f";
constexpr const char* kInks[Plot::kMostRuns] = {"#1f6feb", "#1a7f37", "#8250df", "#e16f24",
                                                "#bf3989", "#1b9aaa", "#6e7781", "#7d4e00"};

// A name may hold anything, and XML allows neither control characters nor U+FFFE and U+FFFF.
std::string ForXml(std::string_view text) {
  return absl::StrReplaceAll(
      Printable(text),
      {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\xEF\xBF\xBE", "?"}, {"\xEF\xBF\xBF", "?"}});
}

// Returns a part of a panel's title that explains a kind of mark.
std::string Key(std::string_view colour, std::string_view text) {
  return absl::StrFormat(R"( <tspan fill="%s" font-weight="normal">%s</tspan>)", colour, text);
}

// Returns a tick interval that divides `span` into about `count` parts. It is 1, 2 or 5 times a
// power of ten.
double RoundInterval(double span, int count) {
  const double power = std::pow(10, std::floor(std::log10(span / count)));
  const double lead = span / count / power;
  return power * (lead > 5 ? 10 : lead > 2 ? 5 : lead > 1 ? 2 : 1);
}

}  // namespace

// Draws one series of each run, with its title and vertical axis, by appending to an SVG document.
class Plot::Panel {
 public:
  // `index` counts panels from the top. If `base` is not 0, the series holds logarithms to it.
  Panel(const Plot& plot, int index, Extremes Column::* series, int base, std::string& svg)
      : plot_(plot),
        series_(series),
        base_(base),
        top_(index * (kTitle + kHeight) + kTitle),
        svg_(svg) {
    Include(series);
  }

  // Widens the vertical axis to show `value`. Call it before DrawFrame().
  void Include(double value) { range_.Add(value); }
  void Include(Extremes Column::* series) {
    for (const Run& run : plot_.runs_) {
      for (const Column& column : run.columns) {
        range_.Add((column.*series).low);
        range_.Add((column.*series).high);
      }
    }
  }

  // `least_span` keeps a flat series from filling the panel with its noise.
  void DrawFrame(std::string_view title, double least_span = 1e-3) {
    if (range_.empty()) range_.Add(0);
    interval_ = RoundInterval(std::max(range_.high - range_.low, least_span), 4);
    if (base_ > 0) interval_ = std::max(interval_, 1.0);
    range_.low = std::floor(range_.low / interval_) * interval_;
    range_.high = std::max(std::ceil(range_.high / interval_) * interval_, range_.low + interval_);
    absl::StrAppendFormat(&svg_,
                          R"(<text x="%d" y="%d" font-weight="bold">%s</text>)"
                          "\n",
                          kLeft, top_ - 9, title);
    for (int tick = 0; range_.low + (tick - 0.5) * interval_ < range_.high; ++tick) {
      const double value = range_.low + tick * interval_;
      DrawHorizontalLine(value, absl::StrFormat(R"(stroke="%s")", kGrid));
      absl::StrAppendFormat(&svg_,
                            R"(<text x="%d" y="%.1f" text-anchor="end">%s</text>)"
                            "\n",
                            kLeft - 8, Y(value) + 4, Label(value));
    }
  }

  void DrawLines() { DrawEach(series_, R"(<polyline stroke-width="1.3" points=")"); }
  void DrawPaths() { DrawEach(series_, R"(<path stroke-width="1.3" d="M)"); }

  // A series with a few values, each as a dot on a dashed line.
  void DrawSparse(Extremes Column::* series) {
    DrawEach(series, R"(<path stroke-dasharray="2 3" d="M)");
    for (size_t run = 0; run < plot_.runs_.size(); ++run) {
      for (const Column& column : plot_.runs_[run].columns) {
        if ((column.*series).empty()) continue;
        absl::StrAppendFormat(&svg_,
                              R"(<path d="M%.1f %.1fl4 4-4 4-4-4z" fill="white" stroke="%s"/>)"
                              "\n",
                              X(column.step), Y((column.*series).last) - 4, kInks[run]);
      }
    }
  }

  // Draws what the guard has found. A diagnosis that goes on is named once.
  void DrawFindings(const std::vector<Column>& columns) {
    constexpr double kLabelWidth = 90;
    double named_at[v1::Diagnosis_ARRAYSIZE] = {};
    for (int i = 0; i < kWidth; ++i) {
      const Column& column = columns[i];
      const double x = kLeft + i + 1;
      if (column.spike)
        absl::StrAppendFormat(&svg_,
                              R"(<path class="spike" d="M%.1f %dl4 -7h-8z" fill="%s"/>)"
                              "\n",
                              x, top_ + 3, kSpike);
      if (column.rollback)
        absl::StrAppendFormat(
            &svg_,
            R"(<path class="rollback" d="M%.1f %dv%d" stroke="%s" stroke-dasharray="4 3"/>)"
            "\n",
            x, top_, kHeight, kAlarm);
      for (const v1::Diagnosis diagnosis : column.diagnoses) {
        if (x - std::exchange(named_at[diagnosis], x) < kLabelWidth) continue;
        absl::StrAppendFormat(
            &svg_,
            R"(<text class="diagnosis" x="%.1f" y="%d" fill="%s" text-anchor="%s">%s</text>)"
            "\n",
            x, top_ + 4 + 12 * diagnosis, kAlarm, i < kWidth - kLabelWidth ? "start" : "end",
            NameOf(diagnosis));
      }
    }
  }

  void DrawHorizontalLine(double value, std::string_view style) {
    absl::StrAppendFormat(&svg_,
                          R"(<path d="M%d %.1fh%d" %s/>)"
                          "\n",
                          kLeft, Y(value), kWidth, style);
  }

  void DrawMarker(int64_t step, double value) {
    absl::StrAppendFormat(&svg_,
                          R"(<circle cx="%.1f" cy="%.1f" r="3" fill="%s"/>)"
                          "\n",
                          X(step), Y(value), kAlarm);
  }

  void DrawStepAxis() {
    const int64_t interval = std::max<int64_t>(std::llround(RoundInterval(plot_.last_step_, 8)), 1);
    for (int64_t step = 0; step <= plot_.last_step_; step += interval) {
      absl::StrAppendFormat(&svg_,
                            R"(<text x="%.1f" y="%d" text-anchor="middle">%d</text>)"
                            "\n",
                            X(step), top_ + kHeight + 18, step);
    }
    absl::StrAppendFormat(&svg_,
                          R"(<text x="%d" y="%d" text-anchor="middle">step</text>)"
                          "\n",
                          kLeft + kWidth / 2, top_ + kHeight + 35);
  }

 private:
  // `opening` starts an element, up to its list of points.
  void DrawEach(Extremes Column::* series, std::string_view opening) {
    for (size_t run = 0; run < plot_.runs_.size(); ++run) {
      std::string points;
      for (const Column& column : plot_.runs_[run].columns) {
        const Extremes& values = column.*series;
        if (values.empty()) continue;
        std::vector<double> path = {values.first, values.low, values.high, values.last};
        path.erase(std::ranges::unique(path).begin(), path.end());
        for (const double value : path)
          absl::StrAppendFormat(&points, "%.1f,%.1f ", X(column.step), Y(value));
      }
      if (points.empty() && opening.ends_with('M')) continue;  // A path must have a point.
      absl::StrAppendFormat(&svg_,
                            R"(%s%s" fill="none" stroke="%s" stroke-linejoin="round"/>)"
                            "\n",
                            opening, points, kInks[run]);
    }
  }

  double X(int64_t step) const {
    return kLeft + static_cast<double>(kWidth) * step / plot_.last_step_;
  }
  double Y(double value) const {
    return top_ + kHeight * (range_.high - value) / (range_.high - range_.low);
  }
  std::string Label(double value) const {
    if (base_ == 2) return absl::StrFormat("%.10g", std::exp2(value));
    return absl::StrFormat("%.5g", base_ > 0 ? std::pow(base_, value) : value);
  }

  const Plot& plot_;
  Extremes Column::* const series_;
  const int base_;
  const int top_;
  std::string& svg_;
  Extremes range_;
  double interval_ = 1;
};

void Plot::Extremes::Add(double value) {
  if (!std::isfinite(value)) return;
  if (empty()) first = value;
  low = std::min(low, value);
  high = std::max(high, value);
  last = value;
}

Plot::Plot(int64_t last_step, double clip_norm)
    : last_step_(std::max<int64_t>(last_step, 1)), clip_norm_(clip_norm) {
  BeginRun("");
}

void Plot::BeginRun(std::string name) {
  if (runs_.size() == 1 && runs_.front().name.empty()) runs_.clear();
  runs_.push_back({std::move(name), std::vector<Column>(kWidth)});
}

Plot::Column& Plot::ColumnOf(int64_t step) {
  return runs_.back().columns[(std::clamp<int64_t>(step, 1, last_step_) * kWidth - 1) / last_step_];
}

void Plot::Add(const v1::StepRecord& step) {
  const v1::Decision& decision = step.decision();
  if (decision.step() > last_step_) return;
  Column& column = ColumnOf(decision.step());
  column.step = decision.step();
  column.loss.Add(step.loss());
  if (step.has_validation_loss()) column.validation_loss.Add(step.validation_loss());
  column.learning_rate.Add(decision.learning_rate());
  column.scale.Add(std::log2(decision.loss_scale()));
  column.spike |= step.suspicious();
  if (step.diagnosis() != v1::DIAGNOSIS_NONE) column.diagnoses.insert(step.diagnosis());
  if (decision.apply()) return column.norm.Add(std::log10(step.grad_norm()));
  column.skipped_scale.Add(std::log2(decision.loss_scale()));
  ++skips_;
}

void Plot::Add(const v1::Event& event) {
  if (event.kind() == v1::Event::KIND_ROLLBACK) ColumnOf(event.step()).rollback = true;
  if (event.kind() == v1::Event::KIND_DIAGNOSIS)
    ColumnOf(event.step()).diagnoses.insert(event.diagnosis());
}

void Plot::DrawLosses(std::string& svg) const {
  const auto any = [&](auto has) {
    return std::ranges::any_of(
        runs_, [&](const Run& run) { return std::ranges::any_of(run.columns, has); });
  };
  std::string title = "Loss";
  if (any([](const Column& one) { return !one.validation_loss.empty(); }))
    title += Key(kText, "&#9671; validation");
  if (any(&Column::spike)) title += Key(kSpike, "&#9660; suspicious");
  if (any(&Column::rollback)) title += Key(kAlarm, "&#166; rollback");
  Panel panel(*this, 0, &Column::loss, 0, svg);
  panel.Include(&Column::validation_loss);
  panel.DrawFrame(title);
  panel.DrawLines();
  panel.DrawSparse(&Column::validation_loss);
  for (const Run& run : runs_) panel.DrawFindings(run.columns);
}

void Plot::DrawScale(std::string& svg) const {
  Panel panel(*this, 1, &Column::scale, 2, svg);
  panel.DrawFrame("Loss scale" + Key(kAlarm, absl::StrCat("&#9679; ", skips_, " skipped")));
  panel.DrawLines();
  for (const Run& run : runs_) {
    for (const Column& column : run.columns) {
      if (!column.skipped_scale.empty()) panel.DrawMarker(column.step, column.skipped_scale.high);
    }
  }
}

void Plot::DrawNorm(std::string& svg) const {
  Panel panel(*this, 2, &Column::norm, 10, svg);
  panel.Include(std::log10(clip_norm_));
  panel.DrawFrame(
      "Gradient norm" +
      (clip_norm_ > 0 ? Key(kAlarm, absl::StrFormat("- - clipped above %g", clip_norm_)) : ""));
  panel.DrawLines();
  if (clip_norm_ > 0)
    panel.DrawHorizontalLine(std::log10(clip_norm_),
                             absl::StrFormat(R"(stroke="%s" stroke-dasharray="5 4")", kAlarm));
}

void Plot::DrawLegend(std::string& svg) const {
  for (size_t run = 0; run < runs_.size() && runs_.size() > 1; ++run) {
    absl::StrAppendFormat(&svg,
                          R"(<text x="%d" y="%d" fill="%s">&#9473; %s</text>)"
                          "\n",
                          kLeft, kPanels * (kTitle + kHeight) + kBottom + kLegendLine * run + 10,
                          kInks[run], ForXml(runs_[run].name));
  }
}

std::string Plot::ToSvg() const {
  const int legend = runs_.size() > 1 ? kLegendLine * static_cast<int>(runs_.size()) : 0;
  std::string svg = absl::StrFormat(
      R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %1$d %2$d" width="%1$d" font-family="sans-serif" font-size="12" fill="%3$s">)"
      "\n"
      R"(<rect width="%1$d" height="%2$d" fill="white"/>)"
      "\n",
      kLeft + kWidth + kRight, kPanels * (kTitle + kHeight) + kBottom + legend, kText);
  DrawLosses(svg);
  DrawScale(svg);
  DrawNorm(svg);
  Panel rate(*this, 3, &Column::learning_rate, 0, svg);
  rate.Include(0.0);
  rate.DrawFrame("Learning rate", /*least_span=*/1e-12);
  rate.DrawPaths();
  rate.DrawStepAxis();
  DrawLegend(svg);
  return svg + "</svg>\n";
}

}  // namespace lockstep
