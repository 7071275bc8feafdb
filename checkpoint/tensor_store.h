// Logical tensors whose pieces lie in safetensors files.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "checkpoint/safetensors.h"
#include "models/parameter.h"
#include "storage/storage.h"

namespace lockstep {

// In a model folder each tensor is one piece. In a checkpoint it has a piece from each rank that
// owned some of it. Either way a reader asks for the box (a rectangle of the tensor) that it needs,
// and nothing else is read. The const methods are thread-safe.
class TensorStore {
 public:
  // `storage` holds the files, and must outlive the store.
  explicit TensorStore(Storage& storage) : storage_(&storage) {}

  // Adds `entry`, of one or two dimensions, as the piece of tensor `name` whose top left corner is
  // at (row, col). The pieces of a tensor must not overlap.
  void Add(const std::string& name, int64_t row, int64_t col, const std::filesystem::path& file,
           const safetensors::Entry& entry);

  void Rename(const std::string& from, const std::string& to);

  bool Has(const std::string& name) const { return pieces_.contains(name); }

  // Reads the box into `out` as fp32, with rows `stride` elements apart. It is corruption if the
  // pieces do not cover the box, or if a file has gone or shrunk since its pieces were added.
  absl::Status Read(const std::string& name, const Box& box, float* out, int64_t stride) const;

 private:
  struct Stored {
    Box box;
    std::filesystem::path file;  // It is opened for each read, since there may be thousands.
    std::string dtype;
    int64_t offset;
  };

  Storage* storage_;
  std::multimap<std::string, Stored> pieces_;
};

}  // namespace lockstep
