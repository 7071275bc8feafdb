// The safetensors format: a little-endian u64, a JSON header of that many bytes, and the data.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "storage/storage.h"

namespace lockstep::safetensors {

struct Entry {
  std::string name;
  std::string dtype;  // Such as "F32".
  std::vector<int64_t> shape;
  int64_t offset = 0;  // Where the tensor's first byte lies in the file.

  bool operator==(const Entry&) const = default;
};

// Returns the file's tensors, after checking that each lies within the file, overlaps no other, and
// has the bytes that its shape needs. A malformed file is bad input, and a failed read is not.
absl::StatusOr<std::vector<Entry>> ReadHeader(const ObjectReader& file);

// Returns the bytes that precede the data in a file of these tensors. The caller then appends the
// tensors' data in the same order. Entry::offset is ignored.
std::string MakeHeader(std::span<const Entry> entries);

// Returns the size of one element of F32, F16 or BF16, and 0 for any other type.
int64_t FloatBytes(std::string_view dtype);

// These convert between fp32 and one of those three types. Encode rounds to nearest even.
void Decode(std::string_view dtype, std::string_view bytes, std::span<float> values);
std::string Encode(std::string_view dtype, std::span<const float> values);

}  // namespace lockstep::safetensors
