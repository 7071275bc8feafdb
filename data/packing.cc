#include "data/packing.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

namespace lockstep {
namespace {

using RowList = std::vector<int32_t>;

// Fills the first sample in a random order, and leaves the rest to the second. If that is nothing
// or too much, both stay as they are.
void DealAnew(RowList& first, RowList& second, std::span<const int32_t> sizes, Capacity capacity,
              RandomKey key) {
  RowList rows = first;
  rows.insert(rows.end(), second.begin(), second.end());
  std::ranges::sort(rows, {}, [&](int32_t row) { return key.Bits(row); });
  RowList taken, left;
  int32_t taken_size = 0, left_size = 0;
  for (const int32_t row : rows) {
    const bool fits =
        taken_size + sizes[row] <= capacity.positions && std::ssize(taken) < capacity.rows;
    (fits ? taken : left).push_back(row);
    (fits ? taken_size : left_size) += sizes[row];
  }
  if (left.empty() || left_size > capacity.positions || std::ssize(left) > capacity.rows) return;
  first = std::move(taken);
  second = std::move(left);
}

}  // namespace

Packed::Packed(std::span<const int32_t> sample_of_row) : rows_(sample_of_row.size()) {
  if (sample_of_row.empty()) return;
  std::vector<int32_t> counts(std::ranges::max(sample_of_row) + 1);
  for (const int32_t sample : sample_of_row) ++counts[sample];
  most_rows_ = std::ranges::max(counts);
  std::inclusive_scan(counts.begin(), counts.end(), std::back_inserter(starts_));
  std::vector<int32_t> next = starts_;
  for (int32_t row = 0; row < std::ssize(rows_); ++row) rows_[next[sample_of_row[row]]++] = row;
}

Packed PackInOrder(std::span<const int32_t> sizes, Capacity capacity) {
  constexpr int32_t kOpenSamples = 64;
  std::vector<Capacity> room;
  std::vector<int32_t> sample_of_row;
  sample_of_row.reserve(sizes.size());
  for (const int32_t size : sizes) {
    const auto samples = static_cast<int32_t>(room.size());
    int32_t sample = std::max(samples - kOpenSamples, 0);
    while (sample < samples && (room[sample].positions < size || room[sample].rows == 0)) ++sample;
    if (sample == samples) room.push_back(capacity);
    room[sample].positions -= size;
    --room[sample].rows;
    sample_of_row.push_back(sample);
  }
  return Packed(sample_of_row);
}

Packed PackTightly(std::span<const int32_t> sizes, Capacity capacity, RandomKey key) {
  std::vector<std::tuple<int32_t, uint32_t, int32_t>> turns;
  turns.reserve(sizes.size());
  for (int32_t row = 0; row < std::ssize(sizes); ++row)
    turns.emplace_back(sizes[row], key.Bits(row) >> 32, row);
  std::ranges::sort(turns, std::greater());

  std::set<std::pair<int32_t, int32_t>> open;  // Each sample with room, after its free positions.
  std::vector<int32_t> rows_in_sample, sample_of_row(sizes.size());
  for (const auto& [size, chance, row] : turns) {
    auto fullest = open.lower_bound({size, 0});
    if (fullest == open.end()) {
      fullest = open.emplace(capacity.positions, static_cast<int32_t>(rows_in_sample.size())).first;
      rows_in_sample.push_back(0);
    }
    auto node = open.extract(fullest);
    auto& [free, sample] = node.value();
    free -= size;
    sample_of_row[row] = sample;
    if (++rows_in_sample[sample] < capacity.rows && free > 0) open.insert(std::move(node));
  }
  return Packed(sample_of_row);
}

Packed Remix(const Packed& packed, std::span<const int32_t> sizes, Capacity capacity,
             RandomKey key) {
  constexpr int kRounds = 16;
  std::vector<RowList> samples;
  samples.reserve(packed.samples());
  for (int64_t i = 0; i < packed.samples(); ++i)
    samples.emplace_back(packed.RowsOf(i).begin(), packed.RowsOf(i).end());
  for (size_t turn = 0; turn < kRounds * samples.size(); ++turn) {
    const size_t one = turn % samples.size(), other = key.For("pairs").Bits(turn) % samples.size();
    if (one != other) DealAnew(samples[one], samples[other], sizes, capacity, key.For(turn));
  }
  std::vector<int32_t> sample_of_row(sizes.size());
  for (int32_t sample = 0; sample < std::ssize(samples); ++sample) {
    for (const int32_t row : samples[sample]) sample_of_row[row] = sample;
  }
  return Packed(sample_of_row);
}

}  // namespace lockstep
