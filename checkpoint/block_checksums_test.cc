#include "checkpoint/block_checksums.h"

#include <random>

#include "base/testing.h"

namespace lockstep {
namespace {

class StringReader final : public ObjectReader {
 public:
  explicit StringReader(const std::string& bytes) : bytes_(bytes) {}

  const std::filesystem::path& path() const override { return path_; }
  int64_t size() const override { return std::ssize(bytes_); }
  absl::Status Read(int64_t offset, std::span<char> out) const override {
    return bytes_.copy(out.data(), out.size(), offset) == out.size() ? absl::OkStatus()
                                                                     : PassingError("short");
  }

 private:
  const std::string& bytes_;
  const std::filesystem::path path_ = "shard";
};

TEST(BlockChecksums, AnyRangeGivesTheAppendedBytesOrAnError) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::string bytes(200'000, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  BlockChecksums checksums;
  for (size_t at = 0; at < bytes.size(); at += 70'001)
    checksums.Append(std::string_view(bytes).substr(at, 70'001));
  const std::unique_ptr<ObjectReader> guarded =
      checksums.Guard(std::make_unique<StringReader>(bytes));

  for (int trial = 0; trial < 100; ++trial) {
    const auto offset = static_cast<int64_t>(random() % bytes.size());
    std::string range(1 + random() % (bytes.size() - offset), '\0');
    ASSERT_OK(guarded->Read(offset, range));
    ASSERT_TRUE(range == bytes.substr(offset, range.size())) << offset;
    char& struck = bytes[offset + random() % range.size()];
    struck ^= 1;
    ASSERT_THAT(guarded->Read(offset, range), IsError(ErrorClass::kPassing, "shard: "));
    struck ^= 1;
  }
}

}  // namespace
}  // namespace lockstep
