#include "storage/crc32c.h"

#include <nmmintrin.h>

#include <cstring>

#include "absl/crc/crc32c.h"

namespace lockstep {
namespace {

// Uses the CPU's CRC instruction, on a whole number of 8-byte words. The prebuilt abseil cannot:
// it is compiled for any x86 CPU, and so falls back on slower lookup tables.
[[gnu::target("sse4.2")]] uint32_t ExtendByWords(uint32_t crc, std::string_view bytes) {
  uint64_t state = ~crc;
  for (uint64_t word = 0; !bytes.empty(); bytes.remove_prefix(sizeof word)) {
    std::memcpy(&word, &bytes.front(), sizeof word);
    state = _mm_crc32_u64(state, word);
  }
  return ~static_cast<uint32_t>(state);
}

}  // namespace

uint32_t ExtendCrc(uint32_t crc, std::string_view bytes) {
  if (__builtin_cpu_supports("sse4.2")) {
    const size_t whole = bytes.size() / sizeof(uint64_t) * sizeof(uint64_t);
    crc = ExtendByWords(crc, bytes.substr(0, whole));
    bytes.remove_prefix(whole);
  }
  return static_cast<uint32_t>(absl::ExtendCrc32c(absl::crc32c_t{crc}, bytes));
}

}  // namespace lockstep
