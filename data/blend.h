// Which source each sample of a blend comes from.
#pragma once

#include <cstdint>
#include <vector>

#include "proto/job.pb.h"

namespace lockstep {

using BlendHistory = google::protobuf::RepeatedPtrField<v1::BlendWeights>;

struct Draw {
  int source = 0;
  int64_t drawn = 0;  // How many samples the source has given before.
};

// Each sample goes to the source that is furthest behind its share, so every stretch of a run has
// the sources in proportion. The pattern repeats after kBlendPeriod samples. When the weights
// change, each source goes on from where it is.
class Blend {
 public:
  Blend(const BlendHistory& history, int64_t batch_size);

  // Samples count from 0.
  Draw At(int64_t sample);

 private:
  struct Era {
    int64_t first_sample = 0;
    std::vector<double> weights;
    std::vector<int64_t> drawn_before;  // From each source.
  };

  void Enter(size_t era);

  std::vector<Era> eras_;
  size_t entered_ = 0;
  // One period of that era, and what each source gives in it.
  std::vector<Draw> pattern_;
  std::vector<int64_t> per_period_;
};

}  // namespace lockstep
