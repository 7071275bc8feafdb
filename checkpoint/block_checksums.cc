#include "checkpoint/block_checksums.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/status_macros.h"
#include "storage/crc32c.h"

namespace lockstep {
namespace {

constexpr int64_t kBlockBytes = 64 << 10;

class GuardedReader final : public ObjectReader {
 public:
  GuardedReader(std::unique_ptr<ObjectReader> inner, std::vector<uint32_t> crcs)
      : inner_(std::move(inner)), crcs_(std::move(crcs)) {}

  const std::filesystem::path& path() const override { return inner_->path(); }
  int64_t size() const override { return inner_->size(); }

  absl::Status Read(int64_t offset, std::span<char> out) const override {
    const int64_t wanted_end = offset + std::ssize(out);
    const int64_t first = offset / kBlockBytes * kBlockBytes;
    const int64_t block_end = (wanted_end + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
    std::string blocks(std::max(wanted_end, std::min(block_end, size())) - first, '\0');
    RETURN_IF_ERROR(inner_->Read(first, blocks));
    for (int64_t at = 0; at < std::ssize(blocks); at += kBlockBytes) {
      const int64_t block = (first + at) / kBlockBytes;
      if (block >= std::ssize(crcs_) ||
          ExtendCrc(0, std::string_view(blocks).substr(at, kBlockBytes)) != crcs_[block])
        return PassingError(path().string(), ": cannot read: two reads gave different bytes");
    }
    std::copy_n(blocks.data() + (offset - first), out.size(), out.data());
    return absl::OkStatus();
  }

 private:
  const std::unique_ptr<ObjectReader> inner_;
  const std::vector<uint32_t> crcs_;
};

}  // namespace

void BlockChecksums::Append(std::string_view bytes) {
  while (!bytes.empty()) {
    if (size_ % kBlockBytes == 0) crcs_.push_back(0);
    const std::string_view part = bytes.substr(0, kBlockBytes - size_ % kBlockBytes);
    crcs_.back() = ExtendCrc(crcs_.back(), part);
    size_ += std::ssize(part);
    bytes.remove_prefix(part.size());
  }
}

std::unique_ptr<ObjectReader> BlockChecksums::Guard(std::unique_ptr<ObjectReader> object) const {
  return std::make_unique<GuardedReader>(std::move(object), crcs_);
}

}  // namespace lockstep
