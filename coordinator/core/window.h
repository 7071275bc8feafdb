// The guard's idea of an ordinary step: the losses and norms of the last ordinary updates.
#pragma once

#include <cstdint>
#include <deque>

#include "absl/status/statusor.h"
#include "coordinator/core/rows.h"

namespace lockstep {

// The window is never stored. It follows from the rows, so a restart, a rollback and a fork all
// find the one that their step had.
class Window {
 public:
  struct Update {
    int64_t step = 0;
    int64_t batch = 0;
    double loss = 0;
    double log_norm = 0;
    double learning_rate = 0;
    double update_norm = 0;  // 0 until it is known.
  };
  struct Spread {
    double mean = 0;
    double deviation = 0;  // The sample deviation.

    double DeviationsAbove(double value) const { return (value - mean) / deviation; }
  };

  // Returns the window as it was after `step`.
  static absl::StatusOr<Window> Read(const v1::ResolvedJob& job, const StepReader& read,
                                     int64_t step);

  // Takes in the next row, if that is an ordinary update.
  void Add(const v1::StepRecord& row);
  void SetUpdateNorm(int64_t step, double norm);

  const std::deque<Update>& updates() const { return updates_; }  // The oldest is first.
  // It judges no step until it is half full.
  bool ready() const { return 2 * std::ssize(updates_) >= size_; }
  // Both require an update.
  Spread loss() const { return SpreadOf(&Update::loss); }
  Spread log_norm() const { return SpreadOf(&Update::log_norm); }

  // The deviation of the loss from one batch to the next, which a steady fall adds little to.
  double loss_noise() const;

  // Returns the index of the first update that may have done damage: a wild one among the last
  // `recent`, or else the last of all. Requires an update.
  int FirstHarmful(int recent) const;
  // Whether the last update moved the weights far more than updates at this learning rate do.
  bool LastIsWildFor(double learning_rate) const;
  // Whether a gradient norm is beyond any doubt, even while the window is not ready.
  bool Dwarfs(double norm) const;

  static double LogOf(double norm);

 private:
  explicit Window(int size) : size_(size) {}
  Spread SpreadOf(double Update::* value) const;

  int size_;
  std::deque<Update> updates_;
};

}  // namespace lockstep
