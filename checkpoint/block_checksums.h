// Ties the bytes that are loaded to the bytes that were checked. A shard has one checksum for all
// of it, but is loaded in ranges, and any read may go wrong by itself.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "storage/storage.h"

namespace lockstep {

class BlockChecksums {
 public:
  // Takes in the next bytes of the object.
  void Append(std::string_view bytes);

  // Returns a reader whose reads fail, with an error that may pass, unless they give the bytes that
  // were appended.
  std::unique_ptr<ObjectReader> Guard(std::unique_ptr<ObjectReader> object) const;

 private:
  int64_t size_ = 0;
  std::vector<uint32_t> crcs_;
};

}  // namespace lockstep
