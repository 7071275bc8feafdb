// The safetensors format: a little-endian u64, a JSON header of that many bytes, and the data.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "storage/file.h"

namespace lockstep::safetensors {

struct Entry {
  std::string name;
  std::string dtype;  // Such as "F32".
  std::vector<int64_t> shape;
  int64_t offset = 0;  // Of its first byte in the file.
};

// Checks that each tensor lies within the file, overlaps no other, and has the bytes that its
// shape needs.
absl::StatusOr<std::vector<Entry>> ReadHeader(const InputFile& file);

// All that comes before the data of these tensors, which follow in this order. Ignores `offset`.
std::string MakeHeader(std::span<const Entry> entries);

// The bytes of one element of F32, F16 or BF16, and 0 for the types that cannot hold weights.
int64_t FloatBytes(std::string_view dtype);

// Between fp32 and one of those three types. Rounds to nearest even.
void Decode(std::string_view dtype, std::string_view bytes, std::span<float> values);
std::string Encode(std::string_view dtype, std::span<const float> values);

}  // namespace lockstep::safetensors
