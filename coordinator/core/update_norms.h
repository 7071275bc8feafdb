// Adds up what the ranks say of the size of the last update. Nothing here is stored, since workers
// repeat what they have said to a new coordinator.
#pragma once

#include <cmath>
#include <map>
#include <optional>

#include "proto/control.pb.h"

namespace lockstep {

class UpdateNorms {
 public:
  explicit UpdateNorms(int parts) : parts_(parts) {}

  // Returns the update's norm once, when the last of the state's parts has been heard of.
  std::optional<double> Add(int part, const v1::UpdateSize& size) {
    if (size.adam_count() != adam_count_) squares_.clear();
    adam_count_ = size.adam_count();
    if (!squares_.emplace(part, size.squared_norm()).second || std::ssize(squares_) < parts_)
      return std::nullopt;
    double sum = 0;
    for (const auto& [one, square] : squares_) sum += square;
    return std::sqrt(sum);
  }

  // The ranks load another state, so the same count may come to mean another update.
  void Forget() { squares_.clear(); }

 private:
  const int parts_;
  int64_t adam_count_ = 0;
  std::map<int, double> squares_;  // By part.
};

}  // namespace lockstep
