#include "coordinator/record/explain.h"

#include <algorithm>

#include "base/status_macros.h"
#include "data/sample_order.h"
#include "job/layout.h"

namespace lockstep {

absl::StatusOr<v1::Explanation> Explain(const Record& record, const v1::ResolvedJob& job,
                                        int64_t step) {
  constexpr int kMostSamples = 4096;
  v1::Explanation explanation;
  ASSIGN_OR_RETURN(*explanation.mutable_step(), record.ReadStep(step));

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
  for (int i = 0; i < std::min(batch, kMostSamples); ++i) {
    v1::Sample& sample = *explanation.add_samples();
    sample.set_index(order.At((step - 1) * batch + i));
    if (Overlap(ShareOf(batch, replica), {i, 1}).count == 0) ++replica.index;
    sample.set_data_rank(replica.index);
    const auto start = std::ranges::upper_bound(starts, sample.index() * length) - 1;
    sample.set_file(job.train_files(static_cast<int>(start - starts.begin())).path());
    sample.set_first_token(sample.index() * length - *start);
  }
  return explanation;
}

}  // namespace lockstep
