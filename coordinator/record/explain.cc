#include "coordinator/record/explain.h"

#include <algorithm>
#include <set>

#include "base/status_macros.h"
#include "data/sample_order.h"
#include "job/batch_order.h"
#include "job/layout.h"

namespace lockstep {

absl::StatusOr<v1::Explanation> Explain(const Record& record, const v1::ResolvedJob& job,
                                        int64_t step) {
  v1::Explanation explanation;
  ASSIGN_OR_RETURN(*explanation.mutable_step(), record.ReadStep(step));
  if (!HasOwnSamples(job, step)) return explanation;

  std::vector<int64_t> starts = {0};
  for (const v1::Fingerprint& file : job.train_files())
    starts.push_back(starts.back() + file.tokens());
  const v1::JobSpec& spec = job.spec();
  const int64_t length = spec.data().sequence_length();
  const int batch = spec.batch().global();
  const SampleOrder order((job.train_tokens() - 1) / length, spec.data().shuffle(), spec.seed());
  explanation.set_batch(batch);
  const int recorded = explanation.step().data();
  Axis replica = {0, recorded > 0 ? recorded : spec.parallel().data()};
  std::set<int> files;
  for (int i = 0; i < std::min(batch, kMostSamplesExplained); ++i) {
    v1::Sample& sample = *explanation.add_samples();
    sample.set_index(order.At((BatchOf(explanation.step()) - 1) * batch + i));
    if (Overlap(ShareOf(batch, replica), {i, 1}).count == 0) ++replica.index;
    sample.set_data_rank(replica.index);
    const auto start = std::ranges::upper_bound(starts, sample.index() * length) - 1;
    const int file = *files.insert(static_cast<int>(start - starts.begin())).first;
    sample.set_file(job.train_files(file).path());
    sample.set_first_token(sample.index() * length - *start);
  }
  if (!explanation.step().suspicious()) return explanation;
  for (const int file : files) *explanation.add_files() = job.train_files(file);
  explanation.set_sequence_length(spec.data().sequence_length());
  explanation.set_model_folder(spec.model().from());
  return explanation;
}

}  // namespace lockstep
