#include "tests/cuda/counting.h"

#include "absl/container/flat_hash_set.h"
#include "tests/cuda/fibers.h"

namespace lockstep::doubles {
namespace {

constexpr unsigned kSampledBlocks = 16;

std::function<void(const Launch&)> the_counter;
absl::flat_hash_set<const void*> packs_read, packs_written;
double sampled_bytes = 0;

}  // namespace

void StartCounting(std::function<void(const Launch&)> counter) { the_counter = std::move(counter); }
bool IsCounting() { return the_counter != nullptr; }
void Count(const Launch& launch) { the_counter(launch); }

void CountKernel(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  packs_read.clear();
  packs_written.clear();
  sampled_bytes = 0;
  // An odd spacing does not keep in step with the strips of a row, which are often even in number.
  const unsigned spacing = blocks / kSampledBlocks | 1;
  noting_accesses = true;
  RunGrid(blocks, threads, kernel, spacing);
  noting_accesses = false;
  const unsigned sampled = blocks / spacing;
  Count({.bytes = sampled_bytes * blocks / sampled});
}

void NoteAccess(const void* address, int64_t bytes, bool is_write) {
  if (bytes > 0 && (is_write ? packs_written : packs_read).insert(address).second)
    sampled_bytes += bytes;
}

}  // namespace lockstep::doubles
