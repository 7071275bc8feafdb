#include "coordinator/record/explain.h"

#include <algorithm>
#include <set>

#include "base/log.h"
#include "base/status_macros.h"
#include "data/sampler.h"
#include "job/batch_order.h"
#include "job/job_spec.h"
#include "job/layout.h"

namespace lockstep {

constexpr int64_t kMostRowsExplained = 10'000;  // A reply's size is limited.

v1::Explanation ExplainRow(const v1::StepRecord& row, const v1::ResolvedJob& job) {
  v1::Explanation explanation;
  *explanation.mutable_step() = row;
  if (IsExternal(job.spec()) || !HasOwnSamples(job, row.decision().step())) return explanation;
  absl::StatusOr<Sampler> sampler = Sampler::Open(job, Split::kTraining);
  if (!sampler.ok()) {
    Log(absl::StrCat("the samples of a step cannot be listed: ", sampler.status().message()));
    return explanation;
  }

  std::vector<int64_t> starts = {0};
  for (const v1::Fingerprint& file : job.train_files())
    starts.push_back(starts.back() + file.tokens());
  std::set<int> files;
  const auto locate = [&](Range piece) {
    const auto start = std::ranges::upper_bound(starts, piece.first) - 1;
    const int file = *files.insert(static_cast<int>(start - starts.begin())).first;
    v1::Sample::Row place;
    place.set_file(job.train_files(file).path());
    place.set_first_token(piece.first - *start);
    place.set_tokens(piece.count);
    return place;
  };

  const v1::JobSpec& spec = job.spec();
  const int batch = spec.batch().global();
  explanation.set_batch(batch);
  Axis replica = {0, row.data() > 0 ? row.data() : spec.parallel().data()};
  int64_t rows = 0;
  for (int i = 0; i < std::min(batch, kMostSamplesExplained) && rows < kMostRowsExplained; ++i) {
    const Sample taken = sampler->At((BatchOf(row) - 1) * batch + i);
    v1::Sample& sample = *explanation.add_samples();
    sample.set_index(taken.index);
    if (Overlap(ShareOf(batch, replica), {i, 1}).count == 0) ++replica.index;
    sample.set_data_rank(replica.index);
    if (taken.padding) continue;
    const v1::Sample::Row first = locate(taken.pieces.front());
    sample.set_file(first.file());
    sample.set_first_token(first.first_token());
    if (!taken.packed) continue;
    for (const Range piece : taken.pieces) *sample.add_rows() = locate(piece);
    rows += sample.rows_size();
  }
  if (!row.suspicious()) return explanation;
  for (const int file : files) *explanation.add_files() = job.train_files(file);
  explanation.set_sequence_length(spec.data().sequence_length());
  const std::string& tokenizer = job.tokenizer().folder();
  explanation.set_model_folder(tokenizer.empty() ? spec.model().from() : tokenizer);
  return explanation;
}

absl::StatusOr<v1::Explanation> Explain(const Record& record, const v1::ResolvedJob& job,
                                        int64_t step) {
  ASSIGN_OR_RETURN(const v1::StepRecord row, record.ReadStep(step));
  return ExplainRow(row, job);
}

}  // namespace lockstep
