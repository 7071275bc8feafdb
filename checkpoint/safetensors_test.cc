#include "checkpoint/safetensors.h"

#include <bit>

#include "base/testing.h"
#include "checkpoint/tensor_store.h"
#include "storage/file.h"
#include "storage/local_storage.h"

namespace lockstep {
namespace {

absl::Status ReadStatus(const std::string& contents) {
  const ScratchFolder folder;
  return safetensors::ReadHeader(InputFile::Open(folder.Write("w.safetensors", contents)).value())
      .status();
}

std::string FileWith(const std::string& header) {
  const auto length = std::bit_cast<std::array<char, 8>>(uint64_t{header.size()});
  return std::string(length.begin(), length.end()) + header + std::string(8, '\0');
}

TEST(Safetensors, EveryCutIsRefused) {
  const std::string whole =
      FileWith(R"({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}})");
  EXPECT_OK(ReadStatus(whole));
  for (size_t size = 0; size < whole.size(); ++size)
    EXPECT_THAT(ReadStatus(whole.substr(0, size)), IsBadInput("cut short"));
}

TEST(Safetensors, DamagedHeadersAreRefused) {
  const std::pair<std::string, std::string> cases[] = {
      {"[]", "must be a JSON object"},
      {R"({"a": 1})", "entry for a is damaged"},
      {R"({"a": {"dtype": "F32", "shape": [-2], "data_offsets": [0, 8]}})", "damaged"},
      {R"({"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}})",
       "do not match its shape"},
      {R"({"a": {"dtype": "F32", "shape": [4294967296, 4294967296], "data_offsets": [0, 0]}})",
       "do not match"},
      {R"({"a": {"dtype": "F16", "shape": [4], "data_offsets": [0, 8]}, "b": {"dtype": "F16", "shape": [1], "data_offsets": [2, 4]}})",
       "overlap"},
      {R"({"a": )" + std::string(100'000, '['), "nested more than 32"}};
  for (const auto& [header, message] : cases)
    EXPECT_THAT(ReadStatus(FileWith(header)), IsBadInput(message));
  EXPECT_THAT(ReadStatus(std::string(64, '\xFF')), IsBadInput("not a safetensors file"));
}

TEST(TensorStore, ReadsABoxAcrossPiecesOfAnyType) {
  const ScratchFolder folder;
  const std::vector<safetensors::Entry> entries = {{"left", "BF16", {2, 2}},
                                                   {"right", "F16", {2, 1}}};
  const auto path =
      folder.Write("w", safetensors::MakeHeader(entries) +
                            safetensors::Encode("BF16", std::vector<float>{1, 2, 4, 5}) +
                            safetensors::Encode("F16", std::vector<float>{3, 6}));
  ASSERT_OK_AND_ASSIGN(const auto stored, safetensors::ReadHeader(InputFile::Open(path).value()));
  TensorStore store(LocalStorage());
  std::vector<float> out(4);
  store.Add("t", 0, 0, path, stored[0]);
  EXPECT_THAT(store.Read("t", {{0, 2}, {1, 2}}, out.data(), 2),
              IsError(ErrorClass::kCorruption, "do not make up the whole"));
  store.Add("t", 0, 2, path, stored[1]);
  EXPECT_OK(store.Read("t", {{0, 2}, {1, 2}}, out.data(), 2));
  EXPECT_THAT(out, testing::ElementsAre(2, 3, 5, 6));
}

}  // namespace
}  // namespace lockstep
