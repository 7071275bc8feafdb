#include "data/row_source.h"

#include <algorithm>
#include <numeric>

#include "data/sample_order.h"

namespace lockstep {
namespace {

// A GPU's attention takes memory and time for as many rows as a sample may have. So a few tiny rows
// must not set that number.
int32_t MostRowsAllowed(std::span<const int32_t> sizes, int64_t length) {
  constexpr int64_t kTimesTheMean = 4, kAlwaysAllowed = 16;
  const int64_t positions = std::accumulate(sizes.begin(), sizes.end(), int64_t{1});
  return static_cast<int32_t>(kAlwaysAllowed +
                              kTimesTheMean * length * std::ssize(sizes) / positions);
}

}  // namespace

RowSource::RowSource(const SourcePlan& plan, std::vector<Range> rows)
    : rows_(std::move(rows)),
      shuffle_(plan.shuffle),
      key_(RandomKey(plan.order_seed).For("packing")) {
  sizes_.reserve(rows_.size());
  for (const Range row : rows_) sizes_.push_back(static_cast<int32_t>(row.count - 1));
  const int32_t settled = plan.settings.rows_per_sample();
  capacity_ = {.positions = static_cast<int32_t>(plan.length),
               .rows = settled > 0 ? settled : MostRowsAllowed(sizes_, plan.length)};
  packed_ = shuffle_ ? PackTightly(sizes_, capacity_, key_) : PackInOrder(sizes_, capacity_);
  capacity_.rows = packed_.most_rows();
  samples_ = (packed_.samples() + plan.batch - 1) / plan.batch * plan.batch;
}

// Rows of one size change places in any case, and among many rows that is enough.
Packed RowSource::Pack(int64_t epoch) const {
  constexpr int64_t kManyRowsOfEachSize = 16;
  const RandomKey key = key_.For(epoch);
  Packed packed = PackTightly(sizes_, capacity_, key);
  if (std::ssize(sizes_) >= kManyRowsOfEachSize * capacity_.positions) return packed;
  return Remix(packed, sizes_, capacity_, key.For("remix"));
}

Sample RowSource::At(int64_t drawn) {
  const int64_t epoch = drawn / samples_, place = drawn % samples_;
  if (shuffle_ && std::exchange(epoch_, epoch) != epoch) packed_ = Pack(epoch);
  const SampleOrder order(packed_.samples(), shuffle_, key_.For(epoch).For("order").Bits(0));
  Sample sample = {.index = order.At(place), .packed = true, .padding = place >= packed_.samples()};
  for (const int32_t row : packed_.RowsOf(sample.index)) sample.pieces.push_back(rows_[row]);
  return sample;
}

}  // namespace lockstep
