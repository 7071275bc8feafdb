#include "tests/cuda/counting.h"

#include <optional>

#include "absl/container/flat_hash_set.h"
#include "tests/cuda/fibers.h"

namespace lockstep::doubles {
namespace {

constexpr unsigned kSampledBlocks = 16;

std::function<void(const Launch&)> the_counter;
// What the sampled blocks of one launch have touched.
struct Sample {
  absl::flat_hash_set<const void*> read, written;
  double bytes = 0;
};
std::optional<Sample> sample;

}  // namespace

void StartCounting(std::function<void(const Launch&)> counter) { the_counter = std::move(counter); }
bool IsCounting() { return the_counter != nullptr; }
void Count(const Launch& launch) { the_counter(launch); }

void CountKernel(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  sample.emplace();
  // An odd spacing does not keep in step with the strips of a row, which are often even in number.
  const unsigned spacing = blocks / kSampledBlocks | 1;
  noting_accesses = true;
  RunGrid(blocks, threads, kernel, spacing);
  noting_accesses = false;
  const unsigned sampled = blocks / spacing;
  Count({.bytes = sample->bytes * blocks / sampled});
}

void NoteAccess(const void* address, int64_t bytes, bool is_write) {
  if (bytes > 0 && (is_write ? sample->written : sample->read).insert(address).second)
    sample->bytes += bytes;
}

}  // namespace lockstep::doubles
