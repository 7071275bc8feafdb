#include "data/rows.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/status_macros.h"
#include "data/held_out.h"
#include "data/megatron_index.h"
#include "data/preparation.h"
#include "storage/fingerprint.h"

namespace lockstep {
namespace {

constexpr int64_t kMostRows = 1 << 30;

absl::Status RefuseSoManyRows(const SourcePlan& plan) {
  return BadInput(ShownName(plan.files[0]), ": begins a source of more than ", kMostRows,
                  " rows, which are too many to pack. Set data.packing to stream, or divide the "
                  "files among the sources of a blend.");
}

// Tokens count from the source's first.
absl::StatusOr<std::vector<Range>> ReadDocuments(const SourcePlan& plan) {
  std::vector<Range> documents;
  int64_t start = 0;
  for (const v1::Fingerprint& file : plan.files) {
    const int64_t first = std::exchange(start, start + file.tokens());
    if (!file.has_index()) {
      documents.push_back({first, file.tokens()});
      continue;
    }
    ASSIGN_OR_RETURN(const InputFile input, InputFile::Open(file.index().path()));
    const size_t before = documents.size();
    RETURN_IF_ERROR(ReadUnchanged(input, file.index(), [&]() -> absl::Status {
      documents.resize(before);
      ASSIGN_OR_RETURN(const MegatronIndex index, MegatronIndex::ReadHeader(input));
      if (std::ssize(documents) + index.bounds > kMostRows) return RefuseSoManyRows(plan);
      return index.ForEachDocument(
          input, [&](Range one) { documents.push_back({first + one.first, one.count}); });
    }));
  }
  return documents;
}

absl::StatusOr<int64_t> CountSupervised(Corpus& corpus, Range tokens) {
  constexpr int64_t kTokensAtOnce = 1 << 20;
  int64_t supervised = 0;
  std::vector<uint8_t> mask;
  for (int64_t done = 0; done < tokens.count; done += kTokensAtOnce) {
    mask.resize(std::min(kTokensAtOnce, tokens.count - done));
    RETURN_IF_ERROR(corpus.ReadMask(tokens.first + done, mask));
    supervised += std::ranges::count(mask, 1);
  }
  return supervised;
}

absl::Status AddLongRow(const SourcePlan& plan, Corpus& corpus, Range row, Rows& rows) {
  ASSIGN_OR_RETURN(const int64_t supervised, CountSupervised(corpus, row));
  if (plan.settings.continues_text() && supervised == row.count) {
    if (std::ssize(rows.pieces) + row.count / plan.length > kMostRows)
      return RefuseSoManyRows(plan);
    for (int64_t done = 0; done < row.count - 1; done += plan.length)
      rows.pieces.push_back(Overlap({row.first + done, plan.length + 1}, row));
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const int64_t left, CountSupervised(corpus, {row.first + 1, plan.length}));
  rows.pieces.push_back({row.first, plan.length + 1});
  ++rows.cut;
  rows.tokens_cut += row.count - plan.length - 1;
  if (supervised > 0 && left == 0) ++rows.cut_before_answer;
  return absl::OkStatus();
}

// Removes and returns the texts that are too long to be held out or kept as a whole.
absl::StatusOr<std::vector<Range>> TakeLongTexts(Corpus& corpus, std::vector<Range>& documents) {
  constexpr int64_t kLongestRowOfText = 4096;
  std::vector<Range> texts;
  for (Range& document : documents) {
    if (document.count <= kLongestRowOfText) continue;
    ASSIGN_OR_RETURN(const int64_t supervised, CountSupervised(corpus, document));
    if (supervised == document.count) texts.push_back(std::exchange(document, {}));
  }
  return texts;
}

absl::Status AddRow(const SourcePlan& plan, Corpus& corpus, Range row, Rows& rows) {
  if (row.count > plan.length + 1) return AddLongRow(plan, corpus, row, rows);
  if (row.count > 1) rows.pieces.push_back(row);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Rows> ReadRows(const SourcePlan& plan) {
  ASSIGN_OR_RETURN(std::vector<Range> documents, ReadDocuments(plan));
  // Only masks are read, so the vocabulary does not matter.
  ASSIGN_OR_RETURN(Corpus corpus, Corpus::Open(plan.files, /*vocabulary=*/0));
  std::vector<Range> long_texts;
  if (plan.share > 0 && plan.settings.continues_text()) {
    ASSIGN_OR_RETURN(long_texts, TakeLongTexts(corpus, documents));
  }
  std::erase_if(documents, [](Range one) { return one.count < 2; });  // It has no target.
  const HeldOut split(std::ssize(documents), plan.share, plan.share_seed);
  Rows rows = {.count = plan.held_out ? split.held() : split.kept()};
  rows.pieces.reserve(rows.count);
  for (int64_t i = 0; i < rows.count; ++i) {
    const Range row = documents[plan.held_out ? split.Held(i) : split.Kept(i)];
    RETURN_IF_ERROR(AddRow(plan, corpus, row, rows));
  }
  for (const Range text : long_texts) {  // The end of each is held out.
    const auto kept = static_cast<int64_t>((1 - plan.share) * text.count);
    const Range part =
        plan.held_out ? Range{text.first + kept, text.count - kept} : Range{text.first, kept};
    RETURN_IF_ERROR(AddRow(plan, corpus, part, rows));
    ++rows.count;
  }
  for (Range& piece : rows.pieces) piece.first += plan.first_token;
  return rows;
}

}  // namespace lockstep
