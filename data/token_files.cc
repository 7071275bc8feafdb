#include "data/token_files.h"

#include "base/error.h"
#include "data/file_bytes.h"
#include "data/lookalikes.h"
#include "data/megatron_index.h"
#include "data/preparation.h"
#include "storage/fingerprint.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

struct Shape {
  int token_bytes = 2;
  int header_bytes = 0;
  int64_t tokens = 0;
};

absl::StatusOr<Shape> ShapeInIndex(const fs::path& path) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  ASSIGN_OR_RETURN(const MegatronIndex index, MegatronIndex::ReadHeader(file));
  ASSIGN_OR_RETURN(const int64_t tokens, index.CountTokens(file));
  return Shape{.token_bytes = index.token_bytes, .tokens = tokens};
}

absl::StatusOr<Shape> ShapeOfBareTokens(const InputFile& file, const Reading& reading) {
  const v1::TokenType type = reading.token_type;
  if (type == v1::TOKEN_TYPE_AUTO) RETURN_IF_ERROR(RefuseOtherThanShortTokens(file));
  // Half of each int32 would pass for a token.
  if (type == v1::TOKEN_TYPE_AUTO && reading.vocabulary > 1 << 16) {
    return BadInput(file.path().string(),
                    ": has no .idx beside it, and bare 16-bit tokens cannot hold a vocabulary of ",
                    reading.vocabulary, ". Copy its .idx too, or set data.token_type.");
  }
  const int bytes = type == v1::TOKEN_TYPE_INT64 ? 8 : type == v1::TOKEN_TYPE_UINT32 ? 4 : 2;
  return Shape{.token_bytes = bytes, .tokens = file.size() / bytes};
}

absl::StatusOr<Shape> ShapeOf(const InputFile& file, const Reading& reading) {
  constexpr int kLlmcHeader = 1024;
  if (const std::optional<fs::path> index = Beside(file.path(), ".idx"))
    return ShapeInIndex(*index);
  ASSIGN_OR_RETURN(const std::string start, StartOf(file, 12));
  const int32_t magic = start.size() == 12 ? ValueAt<int32_t>(start, 0) : 0;
  if (start.starts_with("PK\x03\x04"))
    return BadInput(file.path().string(),
                    ": is a zip archive, such as PyTorch saves. Name a file of tokens.");
  if (magic != 20240520 && magic != 20240801) return ShapeOfBareTokens(file, reading);
  const bool wide = magic == 20240801;
  if (ValueAt<int32_t>(start, 4) != (wide ? 7 : 1))
    return BadInput(file.path().string(), ": has llm.c's header, with the unknown version ",
                    ValueAt<int32_t>(start, 4), kPrepareAgain);
  return Shape{wide ? 4 : 2, kLlmcHeader, ValueAt<uint32_t>(start, 8)};
}

absl::Status RefuseToken(const fs::path& bin, const DatasetNotes& notes, int64_t index,
                         uint64_t token, int32_t vocabulary) {
  v1::Fingerprint file;
  file.set_path(bin.string());
  *file.mutable_preparation() = notes.preparation;
  const std::string fault =
      absl::StrCat(ShownName(file), ": token ", index, " is ", token,
                   ", which is outside the model's vocabulary of ", vocabulary);
  if (notes.tokenizer_tokens <= vocabulary)
    return BadInput(fault, ". Prepare the data with this model's tokenizer.");
  return BadInput(fault, ". The tokenizer has ", notes.tokenizer_tokens,
                  " tokens, and vocab_size is ", vocabulary,
                  ". If it is this model's tokenizer, resize the embedding with transformers' "
                  "resize_token_embeddings(",
                  notes.tokenizer_tokens,
                  ") and save the model, or raise vocab_size if it has no weights. If not, prepare "
                  "the data with this model's tokenizer.");
}

absl::StatusOr<v1::Fingerprint> InspectMask(const fs::path& path, int64_t tokens) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  ASSIGN_OR_RETURN(const std::string header, StartOf(file, kMaskHeaderBytes));
  if (header != std::string_view("LOCKMASK\1\0\0\0\0\0\0\0", kMaskHeaderBytes))
    return BadInput(path.string(), ": is not a mask of version 1", kPrepareAgain);
  if (file.size() != kMaskHeaderBytes + tokens)
    return BadInput(path.string(), ": covers ", file.size() - kMaskHeaderBytes,
                    " tokens, and the dataset has ", tokens, kPrepareAgain);
  return FingerprintOf(file, [&](int64_t offset, std::string_view bytes) {
    const size_t bad =
        bytes.find_first_not_of(std::string_view("\0\1", 2), offset == 0 ? kMaskHeaderBytes : 0);
    return bad == std::string_view::npos
               ? absl::OkStatus()
               : BadInput(path.string(), ": is damaged: byte ", offset + bad, " is neither 0 nor 1",
                          kPrepareAgain);
  });
}

}  // namespace

uint64_t TokenAt(std::string_view bytes, int64_t index, int token_bytes) {
  if (token_bytes == 2) return ValueAt<uint16_t>(bytes, 2 * index);
  return token_bytes == 4 ? ValueAt<uint32_t>(bytes, 4 * index)
                          : ValueAt<uint64_t>(bytes, 8 * index);
}

std::optional<fs::path> TokenFileOf(const fs::path& path) {
  const std::string extension = absl::AsciiStrToLower(path.extension().string());
  if (extension == ".bin") return path;
  const bool is_note = (extension == ".rows" || extension == ".meta") && Beside(path, ".bin");
  if (extension == ".idx" || extension == ".mask" || is_note)
    return Beside(path, ".bin").value_or(fs::path(path).replace_extension(".bin"));
  return std::nullopt;
}

std::optional<fs::path> MaskFileOf(const fs::path& bin) { return Beside(bin, ".mask"); }

absl::StatusOr<v1::Fingerprint> InspectTokenFile(const fs::path& bin, const Reading& reading) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(bin));
  ASSIGN_OR_RETURN(const Shape shape, ShapeOf(file, reading));
  if (file.size() != shape.header_bytes + shape.tokens * shape.token_bytes) {
    return BadInput(bin.string(), ": is cut or damaged: it has ", file.size(), " bytes, and ",
                    shape.tokens, " tokens take ",
                    shape.header_bytes + shape.tokens * shape.token_bytes, kPrepareAgain);
  }
  if (shape.tokens == 0) return BadInput(bin.string(), ": is empty. Leave it out.");
  DatasetNotes notes;
  const std::optional<fs::path> meta = Beside(bin, ".meta");
  if (meta) {
    ASSIGN_OR_RETURN(notes, ReadDatasetNotes(*meta, shape.tokens));
  }
  const auto check = [&](int64_t offset, std::string_view bytes) {
    for (int64_t i = offset == 0 ? shape.header_bytes / shape.token_bytes : 0;
         i < std::ssize(bytes) / shape.token_bytes; ++i) {
      const uint64_t token = TokenAt(bytes, i, shape.token_bytes);
      if (token < static_cast<uint64_t>(reading.vocabulary)) continue;
      return RefuseToken(bin, notes, (offset - shape.header_bytes) / shape.token_bytes + i, token,
                         reading.vocabulary);
    }
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(v1::Fingerprint fingerprint, FingerprintOf(file, check));
  fingerprint.set_tokens(shape.tokens);
  fingerprint.set_token_bytes(shape.token_bytes);
  fingerprint.set_header_bytes(shape.header_bytes);
  if (meta) *fingerprint.mutable_preparation() = notes.preparation;
  if (const std::optional<fs::path> mask = MaskFileOf(bin)) {
    ASSIGN_OR_RETURN(*fingerprint.mutable_mask(), InspectMask(*mask, shape.tokens));
  } else if (notes.preparation.has_prompts()) {
    return BadInput(bin.string(), ": was prepared with prompts, and has lost its .mask",
                    kPrepareAgain);
  }
  return fingerprint;
}

}  // namespace lockstep
