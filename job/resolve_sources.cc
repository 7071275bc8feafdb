#include "job/resolve_sources.h"

#include <algorithm>

#include "base/status_macros.h"
#include "data/file_bytes.h"
#include "data/megatron_index.h"
#include "data/preparation.h"
#include "data/row_source.h"
#include "data/rows.h"
#include "data/sampler.h"
#include "data/stream_source.h"
#include "job/batch_order.h"
#include "job/blend_weights.h"
#include "job/epochs.h"
#include "job/one_stream.h"
#include "storage/fingerprint.h"

namespace lockstep {
namespace {

using Sources = google::protobuf::RepeatedPtrField<v1::DataSource>;

// Without a .meta, a mask marks prompts if there are several documents, and most of them end
// with something to train on. The first thousand decide.
absl::StatusOr<bool> HasPrompts(const v1::Fingerprint& file) {
  constexpr size_t kDocumentsLookedAt = 1000;
  constexpr int64_t kTokensLookedAt = 8;  // A newline or the like may follow the end token.
  const auto path = file.has_mask() ? Beside(file.path(), ".idx") : std::nullopt;
  if (!path || file.has_preparation()) return file.preparation().has_prompts();
  ASSIGN_OR_RETURN(const InputFile input, InputFile::Open(*path));
  ASSIGN_OR_RETURN(const MegatronIndex index, MegatronIndex::ReadHeader(input));
  std::vector<Range> documents;
  RETURN_IF_ERROR(index.ForEachDocument(input, [&](Range one) {
    if (documents.size() < kDocumentsLookedAt) documents.push_back(one);
  }));
  ASSIGN_OR_RETURN(const InputFile mask, InputFile::Open(file.mask().path()));
  size_t supervised = 0;
  for (const Range document : documents) {
    std::string end(std::min(document.count, kTokensLookedAt), 0);
    RETURN_IF_ERROR(
        mask.Read(kMaskHeaderBytes + document.first + document.count - std::ssize(end), end));
    if (end.find('\1') != std::string::npos) ++supervised;
  }
  return documents.size() > 1 && 2 * supervised > documents.size();
}

absl::Status AddIndex(const JobFile& file, std::string_view key, v1::Fingerprint& data) {
  const auto path = data.token_bytes() > 0 ? Beside(data.path(), ".idx") : std::nullopt;
  if (!path &&
      (file.spec.data().packing() == v1::PACKING_ROWS || data.preparation().has_prompts())) {
    return file.places.Refuse(
        key, "has ", data.path(),
        ", whose rows cannot be packed, since no .idx says where they lie. Use a dataset from "
        "`lockstep prepare` with all its files, or set data.packing to stream.");
  }
  if (!path) data.clear_index();
  if (!path || (data.has_index() && LooksUnchanged(data.index()))) return absl::OkStatus();
  ASSIGN_OR_RETURN(const InputFile input, InputFile::Open(*path));
  ASSIGN_OR_RETURN(*data.mutable_index(), FingerprintOf(input));
  return absl::OkStatus();
}

absl::Status ChoosePacking(const JobFile& file, std::string_view key, v1::Packing asked,
                           Sources& sources, DataFiles& files) {
  auto next = files.begin();
  for (v1::DataSource& source : sources) {
    const std::ranges::subrange own(next, next + source.files());
    next = own.end();
    bool rows = asked == v1::PACKING_ROWS;
    for (const v1::Fingerprint& data : own) {
      ASSIGN_OR_RETURN(const bool prompts, HasPrompts(data));
      rows |= prompts && asked == v1::PACKING_AUTO;
    }
    source.set_packing(rows ? v1::PACKING_ROWS : v1::PACKING_STREAM);
    source.set_continues_text(rows && asked == v1::PACKING_AUTO);
    for (v1::Fingerprint& data : own) {
      if (rows) {
        RETURN_IF_ERROR(AddIndex(file, key, data));
      } else {
        data.clear_index();
      }
    }
  }
  return absl::OkStatus();
}

// Returns a subject and its verb, as in "a.txt has".
std::string Subject(const DataFiles& files) {
  return ShownName(files[0]) + (files.size() > 1 ? " and the others have" : " has");
}

absl::Status RequireWholeSample(const JobFile& file, std::string_view key, const DataFiles& files) {
  const int64_t length = file.spec.data().sequence_length();
  if (TokensIn(files) > length) return absl::OkStatus();
  return file.places.Refuse(key, "is too short: ", Subject(files), " ", TokensIn(files),
                            " tokens, and one sample takes ", length + 1,
                            ". Add text, or lower data.sequence_length.");
}

absl::Status RequireSupervisedToken(const JobFile& file, std::string_view key,
                                    const SourcePlan& plan, Source& source) {
  if (!std::ranges::all_of(plan.files, &v1::Fingerprint::has_mask)) return absl::OkStatus();
  ASSIGN_OR_RETURN(Corpus corpus, Corpus::Open(plan.files, /*vocabulary=*/0));
  std::vector<uint8_t> mask;
  for (int64_t drawn = 0; drawn < source.samples(); ++drawn) {
    for (const Range piece : source.At(drawn).pieces) {
      mask.resize(piece.count - 1);
      RETURN_IF_ERROR(corpus.ReadMask(piece.first + 1 - plan.first_token, mask));
      if (std::ranges::find(mask, 1) != mask.end()) return absl::OkStatus();
    }
  }
  if (plan.settings.packing() == v1::PACKING_ROWS) {
    return file.places.Refuse(
        key, "has no supervised token: ", Subject(plan.files), " none within the first ",
        plan.length + 1,
        " tokens of a row. Add rows with a completion, or raise data.sequence_length.");
  }
  return file.places.Refuse(
      key, "has no supervised token in a whole sample: ", plan.files[0].mask().path(),
      plan.files.size() > 1 ? " and the others mask" : " masks",
      " them all. Add rows with a completion, or lower data.sequence_length.");
}

void NoteCutRows(const SourcePlan& plan, const Rows& rows, v1::ResolvedJob& job) {
  if (rows.cut == 0) return;
  std::string notice = absl::StrCat(
      rows.cut, " of ", rows.count, plan.held_out ? " held-out" : "", " rows in ",
      ShownName(plan.files[0]), plan.files.size() > 1 ? " and the others" : "", " are cut after ",
      plan.length + 1, " tokens, which leaves out ", rows.tokens_cut, " tokens");
  if (rows.cut_before_answer > 0)
    absl::StrAppend(&notice, ", and all that is trained on in ", rows.cut_before_answer,
                    " of them");
  absl::StrAppend(&notice, ". Raise data.sequence_length to keep more.");
  if (std::ranges::count(job.notices(), notice) == 0) job.add_notices(notice);
}

// Checks a source, and gives `settings` its `rows_per_sample`. Returns the samples in an epoch.
absl::StatusOr<int64_t> Settle(const JobFile& file, std::string_view key, const SourcePlan& plan,
                               bool checks_masks, v1::DataSource& settings, v1::ResolvedJob& job) {
  std::unique_ptr<Source> source;
  if (plan.settings.packing() == v1::PACKING_ROWS) {
    ASSIGN_OR_RETURN(Rows rows, ReadRows(plan));
    NoteCutRows(plan, rows, job);
    auto packed = std::make_unique<RowSource>(plan, std::move(rows.pieces));
    settings.set_rows_per_sample(packed->rows_per_sample());
    source = std::move(packed);
  } else {
    source = std::make_unique<StreamSource>(plan);
  }
  if (source->samples() == 0 && plan.held_out)
    return file.places.Refuse("data.validation_share",
                              "leaves nothing to train on: ", Subject(plan.files),
                              " only one row or sample. Add data, or use 0.");
  if (source->samples() == 0 || TokensIn(plan.files) < 2)
    return file.places.Refuse(key, "is too short: ", Subject(plan.files),
                              " no row of two tokens or more. Add text.");
  if (checks_masks) RETURN_IF_ERROR(RequireSupervisedToken(file, key, plan, *source));
  return source->samples();
}

absl::Status SettleTraining(const JobFile& file, v1::ResolvedJob& job) {
  const std::vector<SourcePlan> plans = PlanSources(job, Split::kTraining);
  for (int i = 0; i < std::ssize(plans); ++i) {
    if (plans[i].settings.packing() == v1::PACKING_STREAM)
      RETURN_IF_ERROR(RequireWholeSample(file, "data.train", plans[i].files));
    ASSIGN_OR_RETURN(const int64_t samples,
                     Settle(file, "data.train", plans[i], /*checks_masks=*/true,
                            *job.mutable_train_sources(i), job));
    if (job.spec().data().weights().empty())
      job.set_batches_per_epoch(static_cast<double>(samples) / job.spec().batch().global());
  }
  ReweighFrom(1, job);
  SettleEpochs(job);
  if (job.spec().steps() <= kLastBatch) return absl::OkStatus();
  return file.places.Refuse("epochs", "comes to ", job.spec().steps(), " steps. Use ", kLastBatch,
                            " steps at most.");
}

absl::Status SettleValidation(const JobFile& file, const v1::ResolvedJob& earlier,
                              v1::ResolvedJob& job) {
  const int listed = job.validation_sources_size();
  if (listed > 0 && std::ranges::none_of(job.validation_files(), &v1::Fingerprint::has_index))
    RETURN_IF_ERROR(RequireWholeSample(file, "data.validation", job.validation_files()));
  if (job.spec().data().validation_share() > 0) {
    for (const v1::DataSource& source : job.train_sources()) {
      v1::DataSource& held = *job.add_validation_sources() = source;
      held.set_name(job.train_sources_size() > 1 ? source.name() + " (held out)" : "held out");
      held.clear_files();
      held.clear_rows_per_sample();
    }
  }
  const std::vector<SourcePlan> plans = PlanSources(job, Split::kValidation);
  // A listed stream may have nothing to predict, as long as another source has.
  std::vector<absl::Status> barren;
  for (int i = 0; i < std::ssize(plans); ++i) {
    const absl::Status settled =
        Settle(file, i < listed ? "data.validation" : "data.validation_share", plans[i],
               /*checks_masks=*/!BeganAsStream(earlier), *job.mutable_validation_sources(i), job)
            .status();
    const bool may_be_barren = i < listed && plans[i].settings.packing() == v1::PACKING_STREAM &&
                               TokensIn(plans[i].files) > 0;
    if (may_be_barren && ClassOf(settled) == ErrorClass::kJob) {
      barren.push_back(settled);
    } else {
      RETURN_IF_ERROR(settled);
    }
  }
  return !barren.empty() && barren.size() == plans.size() ? barren.front() : absl::OkStatus();
}

}  // namespace

absl::Status ResolveSources(const JobFile& file, const v1::ResolvedJob& earlier,
                            v1::ResolvedJob& job) {
  const bool goes_on = StaysOneStream(earlier, job) && earlier.train_tokens() == job.train_tokens();
  const v1::Packing asked = goes_on ? v1::PACKING_STREAM : file.spec.data().packing();
  RETURN_IF_ERROR(ChoosePacking(file, "data.train", asked, *job.mutable_train_sources(),
                                *job.mutable_train_files()));
  RETURN_IF_ERROR(ChoosePacking(file, "data.validation", asked, *job.mutable_validation_sources(),
                                *job.mutable_validation_files()));
  RETURN_IF_ERROR(SettleTraining(file, job));
  return SettleValidation(file, earlier, job);
}

}  // namespace lockstep
