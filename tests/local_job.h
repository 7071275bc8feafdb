// All the ranks of a job as threads of one test, with the coordinator's real decisions but no
// coordinator. A test can look inside every rank between steps.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/testing.h"
#include "coordinator/core/decide.h"
#include "worker/trainer.h"

namespace lockstep {

// Sizes that divide by little, so that shares and shards are uneven.
inline constexpr char kOddGpt2[] = R"({"model_type": "gpt2", "n_layer": 3, "n_embd": 10,
    "n_head": 2, "n_inner": 13, "vocab_size": 131, "n_positions": 9})";
inline constexpr char kOddLlama[] = R"({"model_type": "llama", "num_hidden_layers": 3,
    "hidden_size": 12, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 13,
    "vocab_size": 131, "attention_bias": true, "mlp_bias": true, "tie_word_embeddings": true})";

class LocalJob {
 public:
  using Edit = std::function<void(Architecture&)>;
  using Tensors = std::map<std::string, std::vector<float>>;

  // `settings` are as for --set. `edit` may change the layers that the family describes.
  LocalJob(std::string_view config_json, const std::vector<std::string>& settings,
           const Edit& edit = nullptr);

  // Gives every rank new groups. The constructor has done this once.
  void Connect();

  void Vote();
  void Apply();
  void Train(int steps);

  // Has every rank write its shard, and commits the checkpoint.
  void Save(Storage& storage, const std::string& folder);
  // Goes on from a checkpoint of `other`, which must have been saved after its last step.
  void Load(Storage& storage, const std::string& folder, const LocalJob& other);

  v1::StepOrder NextOrder() const;
  const v1::StepRecord& last() const { return last_; }
  const std::vector<v1::Vote>& votes() const { return votes_; }
  const v1::ResolvedJob& job() const { return job_; }
  int ranks() const { return static_cast<int>(trainers_.size()); }
  Trainer& trainer(int rank) const { return *trainers_[rank]; }
  const Groups& groups(int rank) const { return groups_[rank]; }

  // The bytes of all that a rank keeps from step to step, but for its gradients.
  std::string StateOf(int rank) const;

  // The logical tensors that the ranks hold in one role, put together from their shards.
  Tensors Gather(Role role) const;

 private:
  ScratchFolder folder_;
  const v1::ResolvedJob job_;
  const Scaler scaler_;
  v1::StepRecord last_;
  std::vector<v1::Vote> votes_;
  const std::unique_ptr<Device> device_;
  std::vector<Groups> groups_;
  std::vector<std::unique_ptr<Trainer>> trainers_;
};

std::string BytesOf(const Tensor& tensor);

}  // namespace lockstep
