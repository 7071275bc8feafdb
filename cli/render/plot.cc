#include "cli/render/plot.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace lockstep {
namespace {

// The margins and the size of a panel, in pixels.
constexpr int kLeft = 88, kWidth = 720, kRight = 24;
constexpr int kTitle = 30, kHeight = 130, kBottom = 44;
constexpr char kInk[] = "#1f6feb", kAlarm[] = "#d1242f", kGrid[] = "#e4e7eb";

// Returns a tick interval that divides `span` into about `count` parts. It is 1, 2 or 5 times a
// power of ten.
double RoundInterval(double span, int count) {
  const double power = std::pow(10, std::floor(std::log10(span / count)));
  const double lead = span / count / power;
  return power * (lead > 5 ? 10 : lead > 2 ? 5 : lead > 1 ? 2 : 1);
}

}  // namespace

// Draws one series, with its title and vertical axis, by appending to an SVG document.
class Plot::Panel {
 public:
  // `index` counts panels from the top. If `base` is not 0, the series holds logarithms to it.
  Panel(const Plot& plot, int index, Extremes Column::* series, int base, std::string& svg)
      : plot_(plot),
        series_(series),
        base_(base),
        top_(index * (kTitle + kHeight) + kTitle),
        svg_(svg) {
    for (const Column& column : plot.columns_) {
      if ((column.*series).empty()) continue;
      range_.Add((column.*series).low);
      range_.Add((column.*series).high);
    }
  }

  // Widens the vertical axis to show `value`. Call it before Draw().
  void Include(double value) { range_.Add(value); }

  void Draw(std::string_view title) {
    if (range_.empty()) range_.Add(0);
    interval_ = RoundInterval(std::max(range_.high - range_.low, 1e-3), 4);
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
    absl::StrAppendFormat(
        &svg_,
        R"(<polyline fill="none" stroke="%s" stroke-width="1.3" stroke-linejoin="round" points=")",
        kInk);
    for (const Column& column : plot_.columns_) {
      const Extremes& values = column.*series_;
      if (values.empty()) continue;
      std::vector<double> path = {values.first, values.low, values.high, values.last};
      path.erase(std::ranges::unique(path).begin(), path.end());
      for (const double value : path)
        absl::StrAppendFormat(&svg_, "%.1f,%.1f ", X(column.step), Y(value));
    }
    svg_ += "\"/>\n";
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
    : last_step_(std::max<int64_t>(last_step, 1)), clip_norm_(clip_norm), columns_(kWidth) {}

void Plot::Add(const v1::StepRecord& step) {
  const v1::Decision& decision = step.decision();
  if (decision.step() > last_step_) return;
  Column& column = columns_[(decision.step() - 1) * kWidth / last_step_];
  column.step = decision.step();
  column.loss.Add(step.loss());
  column.scale.Add(std::log2(decision.loss_scale()));
  if (decision.apply()) return column.norm.Add(std::log10(step.grad_norm()));
  column.skipped_scale.Add(std::log2(decision.loss_scale()));
  ++skips_;
}

std::string Plot::ToSvg() const {
  std::string svg = absl::StrFormat(
      R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %1$d %2$d" width="%1$d" font-family="sans-serif" font-size="12" fill="#24292f">)"
      "\n"
      R"(<rect width="%1$d" height="%2$d" fill="white"/>)"
      "\n",
      kLeft + kWidth + kRight, 3 * (kTitle + kHeight) + kBottom);
  Panel(*this, 0, &Column::loss, 0, svg).Draw("Loss");

  Panel scale(*this, 1, &Column::scale, 2, svg);
  scale.Draw(absl::StrFormat(
      R"(Loss scale <tspan fill="%s" font-weight="normal">&#9679; %d skipped</tspan>)", kAlarm,
      skips_));
  for (const Column& column : columns_) {
    if (!column.skipped_scale.empty()) scale.DrawMarker(column.step, column.skipped_scale.high);
  }

  Panel norm(*this, 2, &Column::norm, 10, svg);
  norm.Include(std::log10(clip_norm_));
  norm.Draw(
      clip_norm_ > 0
          ? absl::StrFormat(
                R"(Gradient norm <tspan fill="%s" font-weight="normal">- - clipped above %g</tspan>)",
                kAlarm, clip_norm_)
          : "Gradient norm");
  if (clip_norm_ > 0)
    norm.DrawHorizontalLine(std::log10(clip_norm_),
                            absl::StrFormat(R"(stroke="%s" stroke-dasharray="5 4")", kAlarm));
  norm.DrawStepAxis();
  return svg + "</svg>\n";
}

}  // namespace lockstep
