// The samples of a job, from all its sources.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "data/blend.h"
#include "data/source.h"

namespace lockstep {

enum class Split : uint8_t { kTraining, kValidation };

// Returns the files whose tokens, end to end, are the corpus that the split's samples lie in.
DataFiles CorpusFiles(const v1::ResolvedJob& job, Split split);

// Returns a plan for each of the split's sources.
std::vector<SourcePlan> PlanSources(const v1::ResolvedJob& job, Split split);

// Returns the most rows in any sample of the job, or 0 if it packs none.
int32_t MostRowsPerSample(const v1::ResolvedJob& job);

class Sampler {
 public:
  // Reads no file unless a source has rows.
  static absl::StatusOr<Sampler> Open(const v1::ResolvedJob& job, Split split);

  int sources() const { return static_cast<int>(sources_.size()); }
  Source& source(int index) const { return *sources_[index]; }

  // Follows a change to the weights. Without a blend, `history` is empty.
  void SetBlend(const BlendHistory& history);

  // Returns the sample that training takes after `drawn` others.
  Sample At(int64_t drawn);

 private:
  std::vector<std::unique_ptr<Source>> sources_;
  int64_t batch_size_ = 0;
  std::string history_;  // Serialized.
  std::optional<Blend> blend_;
};

}  // namespace lockstep
