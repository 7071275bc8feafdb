// Logical tensors whose pieces lie in safetensors files.
#pragma once

#include <filesystem>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "checkpoint/safetensors.h"
#include "models/parameter.h"
#include "storage/storage.h"

namespace lockstep {

// In a model folder each tensor is one piece. In a checkpoint it has a piece from each rank that
// owned some of it. Either way a reader asks for the box (a rectangle of the tensor) that it needs,
// and only its rows are read. The const methods are thread-safe.
class TensorStore {
 public:
  // `storage` holds the files, and must outlive the store.
  explicit TensorStore(Storage& storage)
      : opener_([&storage](const auto& file) { return OpenExpected(storage, file); }) {}

  // The store calls it from one thread at a time.
  using Opener =
      std::function<absl::StatusOr<std::unique_ptr<ObjectReader>>(const std::filesystem::path&)>;
  explicit TensorStore(Opener opener) : opener_(std::move(opener)) {}

  // Adds `entry`, of one or two dimensions, as the piece of tensor `name` whose top left corner is
  // at (row, col). The pieces of a tensor must not overlap.
  void Add(const std::string& name, int64_t row, int64_t col, const std::filesystem::path& file,
           const safetensors::Entry& entry);

  void Rename(const std::string& from, const std::string& to);

  bool Has(const std::string& name) const { return pieces_.contains(name); }

  // Reads the box into `out` as fp32, with rows `stride` elements apart. It is corruption if the
  // pieces do not cover the box, or if a file had gone or shrunk when it was opened.
  absl::Status Read(const std::string& name, const Box& box, float* out, int64_t stride) const;

 private:
  struct Stored {
    Box box;
    std::filesystem::path file;
    std::string dtype;
    int64_t offset;
  };

  // The files that were read last, the newest first. There may be too many to keep all open.
  struct OpenFiles {
    Mutex mutex;
    std::list<std::shared_ptr<const ObjectReader>> recent ABSL_GUARDED_BY(mutex);
  };

  absl::StatusOr<std::shared_ptr<const ObjectReader>> Open(const std::filesystem::path& file) const;

  Opener opener_;
  std::shared_ptr<OpenFiles> open_ = std::make_shared<OpenFiles>();
  std::multimap<std::string, Stored> pieces_;
};

}  // namespace lockstep
