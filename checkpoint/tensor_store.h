// Logical tensors whose pieces lie in safetensors files.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "checkpoint/safetensors.h"
#include "models/parameter_table.h"

namespace lockstep {

// In a model folder each tensor is one piece; in a checkpoint it has a piece from each rank that
// owned some of it. Either way a reader asks for the box that it needs, and reads nothing else.
class TensorStore {
 public:
  // `entry`, of one or two dimensions, is the part of tensor `name` whose corner is (row, col).
  // The pieces of a tensor do not overlap.
  void Add(const std::string& name, int64_t row, int64_t col, const std::filesystem::path& file,
           const safetensors::Entry& entry);

  void Rename(const std::string& from, const std::string& to);

  bool Has(const std::string& name) const { return pieces_.contains(name); }

  // Writes the box as fp32, with rows `stride` apart. Fails if the pieces do not cover it.
  absl::Status Read(const std::string& name, const Box& box, float* out, int64_t stride) const;

 private:
  struct Stored {
    Box box;
    std::filesystem::path file;  // Opened for each read: there may be thousands.
    std::string dtype;
    int64_t offset;
  };

  std::multimap<std::string, Stored> pieces_;
};

}  // namespace lockstep
