#include "data/sampler.h"

#include <algorithm>

#include "base/status_macros.h"
#include "data/row_source.h"
#include "data/rows.h"
#include "data/stream_source.h"
#include "job/job_version.h"

namespace lockstep {
namespace {

using Sources = google::protobuf::RepeatedPtrField<v1::DataSource>;

// Gives each source its files. With no sources, all files are one stream.
std::vector<SourcePlan> Divide(const DataFiles& files, Sources sources, const v1::JobSpec& spec,
                               int64_t first_token) {
  if (sources.empty() && !files.empty()) sources.Add()->set_files(files.size());
  std::vector<SourcePlan> plans;
  auto next = files.begin();
  for (const v1::DataSource& source : sources) {
    if (source.files() == 0) continue;  // It is held out from a source for training.
    plans.push_back({.settings = source,
                     .files = DataFiles(next, next + source.files()),
                     .first_token = first_token,
                     .length = spec.data().sequence_length()});
    next += source.files();
    first_token += TokensIn(plans.back().files);
  }
  return plans;
}

std::vector<SourcePlan> PlanTraining(const v1::ResolvedJob& job, int64_t first_token) {
  const v1::JobSpec& spec = job.spec();
  std::vector<SourcePlan> plans = Divide(job.train_files(), job.train_sources(), spec, first_token);
  for (SourcePlan& plan : plans) {
    plan.shuffle = spec.data().shuffle();
    plan.order_seed = plan.share_seed = spec.seed();
    plan.share = spec.data().validation_share();
    if (plans.size() == 1) plan.batch = spec.batch().global();
  }
  return plans;
}

// A validation may take only the first batches, and they must stand for all of a source. So its
// samples are shuffled, in the same way for every seed, unless they are cut from one file.
std::vector<SourcePlan> PlanValidation(const v1::ResolvedJob& job) {
  std::vector<SourcePlan> plans =
      Divide(job.validation_files(), job.validation_sources(), job.spec(), 0);
  for (SourcePlan& plan : plans) {
    const bool joins_files = plan.files.size() > 1 || JoinsInputs(plan.files[0]);
    plan.shuffle = plan.settings.packing() == v1::PACKING_ROWS ||
                   (joins_files && !job.validation_sources().empty());
  }
  if (job.spec().data().validation_share() == 0) return plans;
  for (SourcePlan& plan : PlanTraining(job, TokensIn(job.validation_files()))) {
    plan.settings = job.validation_sources(static_cast<int>(plans.size()));
    plan.held_out = plan.shuffle = true;
    plan.order_seed = 0;
    plan.batch = 1;
    plans.push_back(std::move(plan));
  }
  return plans;
}

}  // namespace

DataFiles CorpusFiles(const v1::ResolvedJob& job, Split split) {
  if (split == Split::kTraining) return job.train_files();
  DataFiles files = job.validation_files();
  if (job.spec().data().validation_share() > 0) files.MergeFrom(job.train_files());
  return files;
}

std::vector<SourcePlan> PlanSources(const v1::ResolvedJob& job, Split split) {
  return split == Split::kTraining ? PlanTraining(job, 0) : PlanValidation(job);
}

int32_t MostRowsPerSample(const v1::ResolvedJob& job) {
  int32_t most = 0;
  for (const Sources* sources : {&job.train_sources(), &job.validation_sources()}) {
    for (const v1::DataSource& source : *sources) most = std::max(most, source.rows_per_sample());
  }
  return most;
}

absl::StatusOr<Sampler> Sampler::Open(const v1::ResolvedJob& job, Split split) {
  Sampler sampler;
  for (const SourcePlan& plan : PlanSources(job, split)) {
    if (plan.settings.packing() == v1::PACKING_ROWS) {
      ASSIGN_OR_RETURN(Rows rows, ReadRows(plan));
      sampler.sources_.push_back(std::make_unique<RowSource>(plan, std::move(rows.pieces)));
    } else {
      sampler.sources_.push_back(std::make_unique<StreamSource>(plan));
    }
  }
  sampler.batch_size_ = job.spec().batch().global();
  if (split == Split::kTraining) sampler.SetBlend(job.blend());
  return sampler;
}

void Sampler::SetBlend(const BlendHistory& history) {
  std::string serialized;
  for (const v1::BlendWeights& one : history) one.AppendToString(&serialized);
  if (history.empty() || serialized == history_) return;
  history_ = std::move(serialized);
  blend_.emplace(history, batch_size_);
}

Sample Sampler::At(int64_t drawn) {
  const Draw draw = blend_ ? blend_->At(drawn) : Draw{.drawn = drawn};
  return sources_[draw.source]->At(draw.drawn);
}

}  // namespace lockstep
