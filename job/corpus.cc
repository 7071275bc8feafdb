#include "job/corpus.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "job/fingerprint.h"

namespace lockstep {
namespace {

constexpr int64_t kBlockBytes = 16 << 10;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

absl::Status ReadBytes(const InputFile& file, int64_t offset, int64_t most, std::string& block) {
  block.resize(std::min(most, file.size() - offset));
  return file.Read(offset, block);
}

// The tokens of the block of text at `offset`. One more byte is read, to see what follows a CR.
absl::Status ReadTextBlock(const InputFile& file, int64_t offset, std::string& block) {
  RETURN_IF_ERROR(ReadBytes(file, offset, kBlockBytes + 1, block));
  const size_t end = std::min<size_t>(block.size(), kBlockBytes);
  size_t kept = 0;
  for (size_t i = offset == 0 && block.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0;
       i < end; ++i) {
    if (block[i] != '\r' || block[i + 1] != '\n') block[kept++] = block[i];
  }
  block.resize(kept);
  return absl::OkStatus();
}

absl::Status RefuseOtherFormats(const InputFile& file) {
  const std::string path = file.path();
  const std::string extension = absl::AsciiStrToLower(file.path().extension().string());
  for (const char* other : {".bin", ".idx", ".npy", ".jsonl", ".parquet", ".arrow", ".tar"}) {
    if (extension == other)
      return BadInput(path, ": reading ", other, " files is not implemented. Use plain text.");
  }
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
  std::string start;
  RETURN_IF_ERROR(ReadBytes(file, 0, 16, start));
  for (const auto& [offset, bytes, format] : kSignatures) {
    if (start.find(bytes, offset) == offset)
      return BadInput(path, ": is ", format, ". Save it as plain text, in UTF-8.");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Fingerprint> InspectDataFile(const std::filesystem::path& path,
                                                int32_t vocabulary) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  RETURN_IF_ERROR(RefuseOtherFormats(file));
  std::string block;
  ASSIGN_OR_RETURN(v1::Fingerprint fingerprint, FingerprintOf(file));
  bool text = true;
  for (int64_t offset = 0; offset < file.size(); offset += kBlockBytes) {
    RETURN_IF_ERROR(ReadBytes(file, offset, kBlockBytes, block));
    text = text && block.find('\0') == std::string::npos;
  }

  int64_t tokens = 0;
  int64_t line = 1;
  for (int64_t offset = 0; offset < file.size(); offset += kBlockBytes) {
    RETURN_IF_ERROR(text ? ReadTextBlock(file, offset, block)
                         : ReadBytes(file, offset, kBlockBytes, block));
    for (const uint8_t token : block) {
      if (token >= vocabulary) {
        return BadInput(path.string(), ":", line, ": token ", tokens, " is the byte ", token,
                        ", which is outside the model's vocabulary of ", vocabulary,
                        ". Text is read as bytes: use a model with a vocab_size of 256 or more.");
      }
      line += token == '\n' ? 1 : 0;
      ++tokens;
    }
  }
  if (tokens == 0)
    return BadInput(path.string(), ": is empty. Put text in it, or leave it out of data.train.");

  fingerprint.set_tokens(tokens);
  return fingerprint;
}

absl::StatusOr<Corpus> Corpus::Open(const v1::ResolvedJob& job) {
  Corpus corpus;
  corpus.vocabulary_ = job.model().vocabulary();
  corpus.block_.reserve(kBlockBytes + 1);
  for (const v1::Fingerprint& fingerprint : job.train_files()) {
    ASSIGN_OR_RETURN(const InputFile file, OpenUnchanged(fingerprint));
    const int index = static_cast<int>(corpus.files_.size());
    const int64_t end = corpus.size_ + fingerprint.tokens();
    if (fingerprint.tokens() == fingerprint.bytes()) {
      corpus.landmarks_.push_back({std::exchange(corpus.size_, end), index, 0});
    } else {
      for (int64_t offset = 0; offset < file.size(); offset += kBlockBytes) {
        RETURN_IF_ERROR(ReadTextBlock(file, offset, corpus.block_));
        corpus.landmarks_.push_back({corpus.size_, index, offset});
        corpus.size_ += std::ssize(corpus.block_);
      }
    }
    if (corpus.size_ != end) return FileChanged(fingerprint.path());
    corpus.files_.push_back(fingerprint);
  }
  return corpus;
}

absl::Status Corpus::Read(int64_t first, std::span<int32_t> tokens) {
  while (!tokens.empty()) {
    const Landmark& from =
        *std::prev(std::ranges::upper_bound(landmarks_, first, {}, &Landmark::token));
    const v1::Fingerprint& fingerprint = files_[from.file];
    if (!open_ || open_->path().native() != fingerprint.path()) {
      ASSIGN_OR_RETURN(open_, InputFile::Open(fingerprint.path()));
      if (open_->size() != fingerprint.bytes()) return FileChanged(fingerprint.path());
    }
    if (fingerprint.tokens() == fingerprint.bytes()) {
      RETURN_IF_ERROR(
          ReadBytes(*open_, first - from.token, std::min(std::ssize(tokens), kBlockBytes), block_));
    } else {
      RETURN_IF_ERROR(ReadTextBlock(*open_, from.offset, block_));
      block_.erase(0, first - from.token);
      block_.resize(std::min(block_.size(), tokens.size()));
    }
    if (block_.empty()) return FileChanged(fingerprint.path());
    for (size_t i = 0; i < block_.size(); ++i) {
      tokens[i] = static_cast<uint8_t>(block_[i]);
      if (tokens[i] >= vocabulary_) return FileChanged(fingerprint.path());
    }
    first += std::ssize(block_);
    tokens = tokens.subspan(block_.size());
  }
  return absl::OkStatus();
}

}  // namespace lockstep
