#include "data/lookalikes.h"

#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/error.h"
#include "base/text.h"
#include "data/file_bytes.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

constexpr int64_t kBytesLookedAt = 1 << 16;
constexpr std::string_view kLfsPointer = "version https://git-lfs.";
constexpr std::string_view kNumpy = "\x93NUMPY";

std::string ExtensionOf(const InputFile& file) {
  return absl::AsciiStrToLower(file.path().extension().string());
}

absl::Status RefuseLfsPointer(const InputFile& file, std::string_view start) {
  if (!start.starts_with(kLfsPointer)) return absl::OkStatus();
  return BadInput(file.path().string(),
                  ": is a Git LFS pointer, and not the data. Run `git lfs pull`.");
}

// Whether the text opens an object with a key, perhaps in an array.
bool StartsAsJsonRows(std::string_view text) {
  const auto skip = [&](std::string_view mark) {
    text = absl::StripLeadingAsciiWhitespace(text);
    return absl::ConsumePrefix(&text, mark);
  };
  skip("[");
  if (!skip("{") || !skip("\"")) return false;
  text.remove_prefix(std::min(text.find('"'), text.size()));
  return skip("\"") && skip(":");
}

// Whether the line is a table's header, with a column that rows are read from.
bool IsHeaderOfRows(std::string_view line) {
  constexpr std::string_view kColumns[] = {"text",     "prompt",        "completion",
                                           "messages", "conversations", "instruction"};
  const std::vector<std::string> cells =
      absl::StrSplit(absl::AsciiStrToLower(line), absl::ByAnyChar(",;\t\"\r"), absl::SkipEmpty());
  const auto is_name = [](const std::string& cell) { return !absl::StrContains(cell, ' '); };
  return cells.size() > 1 && std::ranges::all_of(cells, is_name) &&
         std::ranges::find_first_of(cells, kColumns) != cells.end();
}

// Returns the type whose tokens would leave the 16-bit words as they are, or nothing. The high half
// of a wide token is 0 or, in a large vocabulary, a little more.
std::string_view WiderTypeOf(std::string_view bytes) {
  constexpr uint16_t kHighestHalf = 7;
  constexpr size_t kFewestWords = 16;
  std::array<uint16_t, 4> largest = {};  // Among the words at each place in a group of four.
  for (size_t word = 0; word < bytes.size() / 2; ++word)
    largest[word % 4] = std::max(largest[word % 4], ValueAt<uint16_t>(bytes, 2 * word));
  const uint16_t high = std::max(largest[1], largest[3]);
  const bool halves_differ = high == 0 ? largest[0] > 0 : high <= kHighestHalf && largest[0] > 255;
  if (bytes.size() / 2 < kFewestWords || !halves_differ) return "";
  return largest[2] == 0 && largest[3] == 0 ? "int64" : "uint32";
}

// Small tokens have zero bytes, and larger ones have all kinds of bytes.
bool IsText(std::string_view bytes) {
  constexpr size_t kFewestBytes = 32, kLongestCharacter = 4;
  const auto is_control = [](char byte) {
    return absl::ascii_iscntrl(byte) && !absl::ascii_isspace(byte);
  };
  if (bytes.size() < kFewestBytes || std::ranges::any_of(bytes, is_control)) return false;
  for (size_t cut = 0; cut < kLongestCharacter; ++cut) {
    if (IsUtf8(bytes.substr(0, bytes.size() - cut))) return true;
  }
  return false;
}

}  // namespace

absl::Status RefuseOtherThanText(const InputFile& file) {
  const std::string path = file.path(), extension = ExtensionOf(file);
  ASSIGN_OR_RETURN(const std::string start, StartOf(file, 32));
  if (extension == ".npy" || start.starts_with(kNumpy))
    return BadInput(path,
                    ": is a NumPy array. Turn it into a dataset with `lockstep prepare`, as "
                    "`lockstep train` does by itself for a file called .npy.");
  if (extension == ".parquet" || extension == ".arrow" || start.starts_with("PAR1\x15") ||
      start.starts_with("ARROW1") || start.starts_with("\xFF\xFF\xFF\xFF"))
    return BadInput(
        path,
        ": a table needs a model with a tokenizer. Name one in data.tokenizer, or use plain text.");
  if (extension == ".tar")
    return BadInput(path, ": reading .tar files is not implemented. Unpack it.");
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json")
    return BadInput(path, ": JSONL needs a model with a tokenizer. Use one, or plain text.");
  struct Signature {
    size_t offset;
    std::string_view bytes, format;
  };
  constexpr Signature kSignatures[] = {{0, "\xFF\xFE", "in UTF-16"},
                                       {0, "\xFE\xFF", "in UTF-16"},
                                       {0, "\x1F\x8B\x08", "a gzip archive"},
                                       {0,
                                        "\xFD"
                                        "7zXZ",
                                        "an xz archive"},
                                       {4, "1AY&SY", "a bzip2 archive"},
                                       {0, "\x28\xB5\x2F\xFD", "a zstd archive"},
                                       {0, "PK\x03\x04", "a zip archive"},
                                       {0, "7z\xBC\xAF", "a 7z archive"},
                                       {0, "%PDF-", "a PDF document"}};
  for (const auto& [offset, bytes, format] : kSignatures) {
    if (start.find(bytes, offset) == offset)
      return BadInput(path, ": is ", format, ". Save it as plain text, in UTF-8.");
  }
  return absl::OkStatus();
}

absl::Status RefuseRowsAsText(const InputFile& file) {
  ASSIGN_OR_RETURN(const std::string bytes, StartOf(file, kBytesLookedAt));
  const std::string_view start =
      absl::StripLeadingAsciiWhitespace(absl::StripPrefix(bytes, "\xEF\xBB\xBF"));
  RETURN_IF_ERROR(RefuseLfsPointer(file, start));
  const bool is_table = ExtensionOf(file) == ".csv" || ExtensionOf(file) == ".tsv" ||
                        IsHeaderOfRows(start.substr(0, start.find('\n')));
  if (!is_table && !StartsAsJsonRows(start)) return absl::OkStatus();
  return BadInput(file.path().string(), ": holds ", is_table ? "a table" : "rows of JSON",
                  ", which needs a model with a tokenizer. Name one in data.tokenizer. To train on "
                  "the file as it stands, set data.tokenizer to bytes.");
}

absl::Status RefuseOtherThanShortTokens(const InputFile& file) {
  const std::string path = file.path();
  constexpr char kIfNot[] = " If it does hold 16-bit tokens, set data.token_type to uint16.";
  ASSIGN_OR_RETURN(const std::string start, StartOf(file, kBytesLookedAt));
  RETURN_IF_ERROR(RefuseLfsPointer(file, start));
  if (start.starts_with(kNumpy))
    return BadInput(path, ": is a NumPy array, with its header. Rename it to end in .npy.");
  if (start.starts_with("LITPKDS"))
    return BadInput(path,
                    ": is in lit-gpt's packed format, which is not implemented. Leave out its "
                    "first 24 bytes, which are the header.");
  if (IsText(start))
    return BadInput(path, ": holds text, and not tokens. Rename it to end in .txt.", kIfNot);
  if (const std::string_view type = WiderTypeOf(start); !type.empty() && file.size() % 4 == 0) {
    return BadInput(path, ": has no .idx beside it, and its tokens look like ", type,
                    ": every second 16-bit word is 0 or nearly so. Copy its .idx too, or set "
                    "data.token_type to ",
                    type, ".", kIfNot);
  }
  return absl::OkStatus();
}

}  // namespace lockstep
