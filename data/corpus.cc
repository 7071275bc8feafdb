#include "data/corpus.h"

#include <algorithm>

#include "base/error.h"
#include "base/status_macros.h"
#include "data/lookalikes.h"
#include "job/layout.h"
#include "storage/fingerprint.h"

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

}  // namespace

absl::StatusOr<v1::Fingerprint> InspectDataFile(const std::filesystem::path& path,
                                                const Reading& reading) {
  if (const auto bin = TokenFileOf(path)) return InspectTokenFile(*bin, reading);
  const int32_t vocabulary = reading.vocabulary;
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  RETURN_IF_ERROR(RefuseOtherThanText(file));
  if (!reading.any_text) RETURN_IF_ERROR(RefuseRowsAsText(file));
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

int64_t TokensIn(const DataFiles& files) {
  int64_t tokens = 0;
  for (const v1::Fingerprint& file : files) tokens += file.tokens();
  return tokens;
}

absl::StatusOr<Corpus> Corpus::Open(const DataFiles& files, int32_t vocabulary) {
  Corpus corpus;
  corpus.vocabulary_ = vocabulary;
  corpus.block_.reserve(kBlockBytes + 1);
  for (const v1::Fingerprint& fingerprint : files) {
    ASSIGN_OR_RETURN(const InputFile file, OpenUnchanged(fingerprint));
    const int index = static_cast<int>(corpus.files_.size());
    const int64_t end = corpus.size_ + fingerprint.tokens();
    if (fingerprint.has_mask()) RETURN_IF_ERROR(OpenUnchanged(fingerprint.mask()).status());
    if (fingerprint.token_bytes() > 0 || fingerprint.tokens() == fingerprint.bytes()) {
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

const Corpus::Landmark& Corpus::LandmarkOf(int64_t token) const {
  return *std::prev(std::ranges::upper_bound(landmarks_, token, {}, &Landmark::token));
}

absl::Status Corpus::Read(int64_t first, std::span<int32_t> tokens) {
  while (!tokens.empty()) {
    const Landmark& from = LandmarkOf(first);
    const v1::Fingerprint& file = files_[from.file];
    const int width = file.token_bytes();
    if (width == 0) {
      RETURN_IF_ERROR(ReadText(from, first, std::ssize(tokens)));
    } else {
      block_.resize(width * std::min(std::ssize(tokens), from.token + file.tokens() - first));
      RETURN_IF_ERROR(
          tokens_.Read(file, file.header_bytes() + (first - from.token) * width, block_));
    }
    const int64_t count = std::ssize(block_) / std::max(width, 1);
    if (count == 0) return FileChanged(file.path());
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t token =
          width == 0 ? static_cast<uint8_t>(block_[i]) : TokenAt(block_, i, width);
      if (token >= static_cast<uint64_t>(vocabulary_)) return FileChanged(file.path());
      tokens[i] = static_cast<int32_t>(token);
    }
    first += count;
    tokens = tokens.subspan(count);
  }
  return absl::OkStatus();
}

absl::Status Corpus::ReadText(const Landmark& from, int64_t first, int64_t most) {
  const v1::Fingerprint& file = files_[from.file];
  if (!open_ || open_->path().native() != file.path()) {
    ASSIGN_OR_RETURN(open_, InputFile::Open(file.path()));
  }
  const bool as_stored = file.tokens() == file.bytes();
  absl::Status read = ReadUnchanged(*open_, file, [&] {
    if (open_->size() != file.bytes()) return FileChanged(file.path());
    return as_stored ? ReadBytes(*open_, first - from.token, std::min(most, kBlockBytes), block_)
                     : ReadTextBlock(*open_, from.offset, block_);
  });
  if (!read.ok()) open_.reset();  // The next try opens it again, which cures a stale handle.
  if (!read.ok() || as_stored) return read;
  block_.erase(0, first - from.token);
  block_.resize(std::min(std::ssize(block_), most));
  return absl::OkStatus();
}

absl::Status Corpus::ReadMask(int64_t first, std::span<uint8_t> mask) {
  std::ranges::fill(mask, 1);
  for (const Landmark& from :
       std::span(&LandmarkOf(first), &LandmarkOf(first + std::ssize(mask) - 1) + 1)) {
    const v1::Fingerprint& file = files_[from.file];
    if (!file.has_mask()) continue;
    const Range part = Overlap({first, std::ssize(mask)}, {from.token, file.tokens()});
    RETURN_IF_ERROR(masks_.Read(
        file.mask(), kMaskHeaderBytes + part.first - from.token,
        {reinterpret_cast<char*>(&mask[part.first - first]), static_cast<size_t>(part.count)}));
  }
  return absl::OkStatus();
}

absl::Status Corpus::Mapping::Read(const v1::Fingerprint& wanted, int64_t offset,
                                   std::span<char> out) {
  if (of != &wanted) {
    ASSIGN_OR_RETURN(file, MappedFile::Open(wanted.path()));
    of = &wanted;
  }
  absl::Status read = ReadUnchanged(file->file(), wanted, [&] { return file->Read(offset, out); });
  if (!read.ok()) of = nullptr;
  return read;
}

}  // namespace lockstep
