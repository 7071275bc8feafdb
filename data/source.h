// Where samples come from: some of a job's files, as one stream of tokens or as rows.
#pragma once

#include <cstdint>
#include <vector>

#include "data/corpus.h"
#include "job/layout.h"
#include "proto/job.pb.h"

namespace lockstep {

struct Sample {
  int64_t index = 0;  // Among the samples of its source, in its epoch.
  // Runs of the corpus's tokens, none of which sees another. The last token of each is only a
  // target, so n tokens take n - 1 positions.
  std::vector<Range> pieces;
  bool packed = false;   // The pieces are rows.
  bool padding = false;  // It repeats another sample to fill a batch, and does not count.
};

struct SourcePlan {
  v1::DataSource settings;
  DataFiles files;
  int64_t first_token = 0;  // Of the first file, in the corpus.
  int64_t length = 0;
  bool shuffle = false;
  uint64_t order_seed = 0;
  // The source is what this share, picked by this seed, holds out, or else what it leaves.
  double share = 0;
  uint64_t share_seed = 0;
  bool held_out = false;
  int64_t batch = 1;  // An epoch of rows is padded to a multiple of so many samples.
};

class Source {
 public:
  virtual ~Source() = default;

  // In each epoch.
  virtual int64_t samples() const = 0;
  // Returns the sample that is taken after `drawn` others. It depends on nothing else.
  virtual Sample At(int64_t drawn) = 0;
};

}  // namespace lockstep
