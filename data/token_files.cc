#include "data/token_files.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "storage/fingerprint.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr char kAgain[] = ". Copy or prepare the dataset again.";

struct Shape {
  int token_bytes = 2;
  int header_bytes = 0;
  int64_t tokens = 0;
};

template <typename T>
T At(std::string_view bytes, size_t offset) {
  T value;
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

// The file of the same name with another extension, in either letter case.
std::optional<fs::path> Beside(fs::path file, const std::string& extension) {
  std::error_code ignored;
  for (const std::string& spelling : {extension, absl::AsciiStrToUpper(extension)}) {
    if (fs::exists(file.replace_extension(spelling), ignored)) return file;
  }
  return std::nullopt;
}

// As much as there is, of the first `most` bytes.
absl::StatusOr<std::string> StartOf(const InputFile& file, int64_t most) {
  std::string bytes(std::min(most, file.size()), 0);
  RETURN_IF_ERROR(file.Read(0, bytes));
  return bytes;
}

// Documents join into one stream, so all that matters of an index is that they lie end to end.
absl::StatusOr<Shape> ReadMegatronIndex(const fs::path& path) {
  constexpr int64_t kHeader = 34, kBatch = 1 << 16;
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  ASSIGN_OR_RETURN(const std::string header, StartOf(file, kHeader));
  if (std::ssize(header) < kHeader || !header.starts_with(std::string_view("MMIDIDX\0\0", 9)))
    return BadInput(path.string(), ": is cut short, or is not a Megatron index", kAgain);
  if (At<uint64_t>(header, 9) != 1)
    return BadInput(path.string(), ": has version ", At<uint64_t>(header, 9),
                    ", and only 1 is known", kAgain);
  const int type = At<uint8_t>(header, 17);
  if (type != 8 && type != 4)
    return BadInput(path.string(), ": has tokens of type ", type,
                    ". Build it with uint16 (8) or int32 (4).");
  const auto sequences = At<uint64_t>(header, 18), documents = At<uint64_t>(header, 26);
  const auto size = static_cast<uint64_t>(file.size());
  if (sequences > size || documents > size || kHeader + 12 * sequences + 8 * documents != size) {
    return BadInput(path.string(), ": is damaged: its ", size, " bytes are not what ", sequences,
                    " sequences in ", documents, " document bounds take", kAgain);
  }
  Shape shape = {.token_bytes = type == 8 ? 2 : 4};
  const auto count = static_cast<int64_t>(sequences);
  std::string lengths, offsets;
  for (int64_t first = 0; first < count; first += kBatch) {
    const int64_t batch = std::min(kBatch, count - first);
    lengths.resize(4 * batch);
    offsets.resize(8 * batch);
    RETURN_IF_ERROR(file.Read(kHeader + 4 * first, lengths));
    RETURN_IF_ERROR(file.Read(kHeader + 4 * count + 8 * first, offsets));
    for (int64_t i = 0; i < batch; ++i) {
      if (At<int32_t>(lengths, 4 * i) < 0 ||
          At<int64_t>(offsets, 8 * i) != shape.tokens * shape.token_bytes ||
          shape.tokens >> 60 != 0)
        return BadInput(path.string(), ": is damaged: sequence ", first + i,
                        " does not follow the one before", kAgain);
      shape.tokens += At<int32_t>(lengths, 4 * i);
    }
  }
  return shape;
}

absl::StatusOr<Shape> ShapeOf(const InputFile& file) {
  constexpr int kLlmcHeader = 1024;
  if (const std::optional<fs::path> index = Beside(file.path(), ".idx"))
    return ReadMegatronIndex(*index);
  ASSIGN_OR_RETURN(const std::string start, StartOf(file, 12));
  const int32_t magic = start.size() == 12 ? At<int32_t>(start, 0) : 0;
  if (start.starts_with("PK\x03\x04"))
    return BadInput(file.path().string(),
                    ": is a zip archive, such as PyTorch saves. Name a file of tokens.");
  if (magic != 20240520 && magic != 20240801) return Shape{.tokens = file.size() / 2};
  const bool wide = magic == 20240801;
  if (At<int32_t>(start, 4) != (wide ? 7 : 1))
    return BadInput(file.path().string(), ": has llm.c's header, with the unknown version ",
                    At<int32_t>(start, 4), kAgain);
  return Shape{wide ? 4 : 2, kLlmcHeader, At<uint32_t>(start, 8)};
}

absl::StatusOr<v1::Fingerprint> InspectMask(const fs::path& path, int64_t tokens) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  ASSIGN_OR_RETURN(const std::string header, StartOf(file, kMaskHeaderBytes));
  if (header != std::string_view("LOCKMASK\1\0\0\0\0\0\0\0", kMaskHeaderBytes))
    return BadInput(path.string(), ": is not a mask of version 1", kAgain);
  if (file.size() != kMaskHeaderBytes + tokens)
    return BadInput(path.string(), ": covers ", file.size() - kMaskHeaderBytes,
                    " tokens, and the dataset has ", tokens, kAgain);
  return FingerprintOf(file, [&](int64_t offset, std::string_view bytes) {
    const size_t bad =
        bytes.find_first_not_of(std::string_view("\0\1", 2), offset == 0 ? kMaskHeaderBytes : 0);
    return bad == std::string_view::npos ? absl::OkStatus()
                                         : BadInput(path.string(), ": is damaged: byte ",
                                                    offset + bad, " is neither 0 nor 1", kAgain);
  });
}

}  // namespace

uint32_t TokenAt(std::string_view bytes, int64_t index, int token_bytes) {
  return token_bytes == 2 ? At<uint16_t>(bytes, 2 * index) : At<uint32_t>(bytes, 4 * index);
}

std::optional<fs::path> TokenFileOf(const fs::path& path) {
  const std::string extension = absl::AsciiStrToLower(path.extension().string());
  if (extension == ".bin") return path;
  if (extension == ".idx" || extension == ".mask" || (extension == ".rows" && Beside(path, ".bin")))
    return Beside(path, ".bin").value_or(fs::path(path).replace_extension(".bin"));
  return std::nullopt;
}

std::optional<fs::path> MaskFileOf(const fs::path& bin) { return Beside(bin, ".mask"); }

absl::StatusOr<v1::Fingerprint> InspectTokenFile(const fs::path& bin, int32_t vocabulary) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(bin));
  ASSIGN_OR_RETURN(const Shape shape, ShapeOf(file));
  if (file.size() != shape.header_bytes + shape.tokens * shape.token_bytes) {
    return BadInput(bin.string(), ": is cut or damaged: it has ", file.size(), " bytes, and ",
                    shape.tokens, " tokens take ",
                    shape.header_bytes + shape.tokens * shape.token_bytes, kAgain);
  }
  // Half of each int32 would pass for a token.
  if (shape.header_bytes == 0 && vocabulary > 1 << 16 && !Beside(bin, ".idx")) {
    return BadInput(bin.string(),
                    ": has no .idx beside it, and bare 16-bit tokens cannot hold a vocabulary of ",
                    vocabulary, ". Copy its .idx too.");
  }
  if (shape.tokens == 0) return BadInput(bin.string(), ": is empty. Leave it out.");
  const auto check = [&](int64_t offset, std::string_view bytes) {
    for (int64_t i = offset == 0 ? shape.header_bytes / shape.token_bytes : 0;
         i < std::ssize(bytes) / shape.token_bytes; ++i) {
      const uint32_t token = TokenAt(bytes, i, shape.token_bytes);
      if (token < static_cast<uint32_t>(vocabulary)) continue;
      return BadInput(bin.string(), ": token ",
                      (offset - shape.header_bytes) / shape.token_bytes + i, " is ", token,
                      ", which is outside the model's vocabulary of ", vocabulary,
                      ". Prepare the data with this model's tokenizer.");
    }
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(v1::Fingerprint fingerprint, FingerprintOf(file, check));
  fingerprint.set_tokens(shape.tokens);
  fingerprint.set_token_bytes(shape.token_bytes);
  fingerprint.set_header_bytes(shape.header_bytes);
  if (const std::optional<fs::path> mask = MaskFileOf(bin)) {
    ASSIGN_OR_RETURN(*fingerprint.mutable_mask(), InspectMask(*mask, shape.tokens));
  }
  return fingerprint;
}

}  // namespace lockstep
