// The libFuzzer target for Lockstep's own parsers. LOCKSTEP_PARSER selects one. Whatever the bytes,
// a parser must either accept them or refuse them as bad input.
#include <cstdlib>
#include <fstream>

#include "absl/log/check.h"
#include "base/error.h"
#include "checkpoint/safetensors.h"
#include "data/corpus.h"
#include "data/rows.h"
#include "job/job_file.h"
#include "models/model_config.h"
#include "storage/file.h"
#include "storage/fingerprint.h"

namespace lockstep {
namespace {

constexpr int32_t kVocabulary = 60'000;

std::filesystem::path Write(std::string_view name, std::string_view bytes) {
  std::filesystem::path path = std::filesystem::path(std::getenv("LOCKSTEP_SCRATCH")) / name;
  std::filesystem::remove(path);
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

// A data file that passes inspection must then be readable from end to end.
absl::Status ReadData(const std::filesystem::path& path) {
  const absl::StatusOr<v1::Fingerprint> file = InspectDataFile(path, {kVocabulary});
  if (!file.ok()) return file.status();
  DataFiles files;
  *files.Add() = *file;
  Corpus corpus = Corpus::Open(files, kVocabulary).value();
  std::vector<int32_t> tokens(corpus.size());
  std::vector<uint8_t> mask(corpus.size());
  CHECK_OK(corpus.Read(0, tokens));
  CHECK_OK(corpus.ReadMask(0, mask));
  const std::filesystem::path index = std::filesystem::path(path).replace_extension(".idx");
  if (!std::filesystem::exists(index)) return absl::OkStatus();
  *files[0].mutable_index() = FingerprintOf(InputFile::Open(index).value()).value();
  return ReadRows({.files = files, .length = 2}).status();
}

absl::Status Parse(std::string_view parser, std::string_view bytes) {
  std::vector<std::string> notices;
  if (parser == "job") return LoadJobFile(Write("job.yaml", bytes), {}).status();
  if (parser == "config") return ReadModelConfig(Write("config.json", bytes), notices).status();
  if (parser == "safetensors")
    return safetensors::ReadHeader(InputFile::Open(Write("weights", bytes)).value()).status();
  if (parser == "text") return ReadData(Write("text", bytes));
  if (parser == "bin") return ReadData(Write("alone.bin", bytes));
  CHECK(parser == "idx" || parser == "mask");
  Write(absl::StrCat(parser, ".", parser), bytes);
  return ReadData(Write(absl::StrCat(parser, ".bin"), "1a2b3c4d5e"));
}

}  // namespace
}  // namespace lockstep

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const absl::Status status =
      lockstep::Parse(std::getenv("LOCKSTEP_PARSER"), {reinterpret_cast<const char*>(data), size});
  CHECK(status.ok() || lockstep::ClassOf(status) == lockstep::ErrorClass::kJob) << status;
  return 0;
}
