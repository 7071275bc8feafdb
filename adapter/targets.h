// The linear layers that an adapter covers, and the names by which users choose them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "proto/job.pb.h"

namespace lockstep {

inline constexpr int kMostAdapterRank = 4096;
inline constexpr std::string_view kAllLinear = "all-linear";  // peft's word for every layer below.

struct AdaptableLayer {
  std::string name;  // In full, as in transformers.
  int block = 0;
};

// The linear layers of the model's blocks, in order.
std::vector<AdaptableLayer> AdaptableLayers(const v1::ModelConfig& model);

// The embeddings and the head, which peft can adapt and Lockstep cannot.
std::vector<std::string> OtherLayers(const v1::ModelConfig& model);

// As in peft, a target is a layer's whole name, or its end from a dot on.
bool IsNamedBy(std::string_view layer, std::string_view target);

struct LoraPlan {
  struct Target {
    std::string name;
    int rank = 0;
    double alpha = 0;
  };

  int rank = 0;  // These two are what a target has unless a pattern says otherwise.
  double alpha = 0;
  bool rank_stabilized = false;  // The scale is alpha / sqrt(rank), and not alpha / rank.
  std::vector<Target> targets;   // In the order of AdaptableLayers.
};

// Returns a sorted list of targets that names just the plan's layers: the last parts of their names
// if that is enough, and else their whole names.
std::vector<std::string> ShortTargets(const LoraPlan& plan, const v1::ModelConfig& model);

}  // namespace lockstep
