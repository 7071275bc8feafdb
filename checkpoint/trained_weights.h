// The weights of a run's model at a checkpoint, with any adapter merged in.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/tensor_store.h"
#include "models/architecture.h"
#include "proto/job.pb.h"

namespace lockstep {

// A checkpoint has only what is trained. The rest comes from where the run took it.
class TrainedWeights {
 public:
  // `checkpoint` is from OpenShards. It must outlive the result.
  static absl::StatusOr<TrainedWeights> Open(const TensorStore& checkpoint,
                                             const v1::ResolvedJob& job);

  // Reads whole rows of one of the model's BaseParameters.
  absl::Status Read(const Parameter& parameter, const Box& box, std::span<float> out) const;

 private:
  struct Adapted {
    std::string layer;
    AdapterConfig adapter;
    LinearConfig::Format format;
  };

  TrainedWeights(const TensorStore& checkpoint, uint64_t seed)
      : checkpoint_(&checkpoint), seed_(seed) {}

  // Returns a box of one of an adapter's matrices, or the transpose of that box.
  absl::StatusOr<std::vector<float>> ReadFactor(const std::string& name, const Box& box,
                                                bool transpose) const;
  absl::Status AddAdapter(const Adapted& adapted, const Box& box, std::span<float> weights) const;

  const TensorStore* checkpoint_;
  uint64_t seed_;
  std::optional<TensorStore> base_;
  std::map<std::string, Adapted> adapted_;  // By the name of the weight.
};

}  // namespace lockstep
