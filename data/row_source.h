// Samples that are packed from whole rows.
#pragma once

#include <vector>

#include "data/packing.h"
#include "data/source.h"

namespace lockstep {

// Every epoch has each row once, and the same number of samples. So a sample's epoch follows from
// its number, and only that epoch has to be packed.
class RowSource final : public Source {
 public:
  // `rows` are Rows::pieces. If the plan has no `rows_per_sample` yet, this picks it.
  RowSource(const SourcePlan& plan, std::vector<Range> rows);

  int64_t samples() const override { return samples_; }
  Sample At(int64_t drawn) override;

  int32_t rows_per_sample() const { return capacity_.rows; }

 private:
  Packed Pack(int64_t epoch) const;

  const std::vector<Range> rows_;
  const bool shuffle_;
  const RandomKey key_;
  std::vector<int32_t> sizes_;  // The positions that each row takes.
  Capacity capacity_;
  int64_t samples_ = 0;
  int64_t epoch_ = -1;  // That of `packed_`.
  Packed packed_;
};

}  // namespace lockstep
