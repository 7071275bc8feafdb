// What a model is made of: a config for each of its layers. A family fills this in, and the
// parameter table and the layers are both built from it. Sizes are those of the whole model, before
// it is split between ranks, and names are those of transformers.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

struct NormConfig {
  enum Kind : uint8_t {
    kLayerNorm,  // Has the parameters NAME.weight and NAME.bias.
    kRmsNorm,    // Has only NAME.weight.
  };

  std::string name;
  Kind kind = kRmsNorm;
  double epsilon = 0;
  double gain_offset = 0;  // The gain is NAME.weight plus this.
};

// A low-rank adapter (LoRA) of one of a linear layer's names. It adds scale * B A to the [out, in]
// weight, where A is [rank, in] and B is [out, rank].
struct AdapterConfig {
  static std::string NameOfA(const std::string& layer) { return layer + ".lora_A.weight"; }
  static std::string NameOfB(const std::string& layer) { return layer + ".lora_B.weight"; }

  int64_t rank = 0;
  double scale = 0;
};

// A linear layer may compute several parts in one GEMM, such as the query, the key and the value.
struct LinearConfig {
  enum Format : uint8_t {
    kLinear,  // As torch.nn.Linear: an [out, in] weight and a name for each part.
    kConv1D,  // As GPT-2's Conv1D: one name, and one [in, out] weight with the parts side by side.
  };

  std::vector<std::string> names;  // Each has NAME.weight, and with `bias` also NAME.bias.
  Format format = kLinear;
  bool bias = false;
  double deviation = 0;  // Of random initial weights.
  std::map<std::string, AdapterConfig>
      adapters;  // By name. They come from the job, not the family.
};

// An RMS norm of each query head and each key head, before any rotation. All query heads share one
// gain, NAME.weight, and all key heads share another.
struct QkNormConfig {
  std::string query_name;
  std::string key_name;
  double epsilon = 0;
  double gain_offset = 0;  // As in NormConfig.
};

struct AttentionConfig {
  LinearConfig qkv;
  std::optional<QkNormConfig> qk_norm;
  LinearConfig out;
  // Rotary positions, in radians a position for each pair of elements in a head. Empty for none.
  std::vector<double> rope_frequencies;
  double rope_factor = 1;  // Multiplies the cosines and sines.
  // A query sees this many keys at most, its own included. 0 is no limit. All blocks that have a
  // window have the same.
  int64_t window = 0;
};

struct MlpConfig {
  enum Activation : uint8_t {
    kGelu,    // `up` has one part.
    kSwiGlu,  // `up` has two parts: the gate, and then the values that it gates.
    kGeGlu,   // As kSwiGlu, with GELU in place of SiLU.
  };

  Activation activation = kSwiGlu;
  int64_t width = 0;
  LinearConfig up;
  LinearConfig down;
};

// A pre-norm transformer block: x += attention(norm(x)), and then x += mlp(norm(x)).
struct BlockConfig {
  NormConfig attention_norm;
  AttentionConfig attention;
  NormConfig mlp_norm;
  MlpConfig mlp;
  // RMS norms of each half's output, before it is added to x.
  std::optional<NormConfig> attention_output_norm;
  std::optional<NormConfig> mlp_output_norm;
  // Whether the block's biases are numbered after all its weights, rather than each after its own.
  // Records name parameters by number, so a released family never changes this.
  bool biases_last = true;
};

struct EmbeddingConfig {
  struct LearnedPositions {
    std::string name;
    int64_t count = 0;
  };

  std::string name;
  std::optional<LearnedPositions> positions;
  double deviation = 0;  // Of random initial weights, here and in an untied head.
  double scale = 1;      // Multiplies the embedding's output.
};

struct HeadConfig {
  NormConfig norm;
  std::string name;
  bool tied = false;  // The head uses the embedding's table, and has no weight of its own.
};

struct Architecture {
  int64_t vocabulary = 0;
  int64_t width = 0;  // Of the residual stream.

  // All blocks have the same heads, since a GPU plans fused attention for one shape.
  int heads = 0;
  int kv_heads = 0;
  int64_t head_width = 0;
  double attention_scale = 0;  // Of the scores. 0 stands for 1 / sqrt(head_width).

  EmbeddingConfig embedding;
  std::vector<BlockConfig> blocks;
  HeadConfig head;

  // Shell patterns. A parameter whose name matches one is not trained. The weights of one linear
  // layer's parts are one matrix, so they must be frozen together, and so must their biases.
  std::vector<std::string> frozen;
  bool trains_only_adapters = false;

  // The linear layers of all blocks, in order.
  std::vector<LinearConfig*> LinearLayers() {
    std::vector<LinearConfig*> layers;
    for (BlockConfig& block : blocks)
      layers.insert(layers.end(),
                    {&block.attention.qkv, &block.attention.out, &block.mlp.up, &block.mlp.down});
    return layers;
  }
};

}  // namespace lockstep
