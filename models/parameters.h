// The parameter table: which part of which tensor a rank holds, and where. Initialisation, the
// scan, the update, checkpoints and export all read it, so they cannot disagree.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "job/layout.h"
#include "proto/job.pb.h"

namespace lockstep {

// A rectangle of a matrix. A vector is a matrix of one row.
struct Box {
  Range rows;
  Range cols;

  int64_t size() const { return rows.count * cols.count; }
};

// A box of a logical tensor. It lies in the rank's own matrix from row 0 and column `local_col`.
struct Slice {
  Box box;
  int64_t local_col = 0;
};

struct ParameterRef {
  int unit = 0;
  int index = 0;
};

struct Parameter {
  std::string name;            // As in transformers.
  std::vector<int64_t> shape;  // Of the logical tensor: one or two dimensions.
  int id = 0;                  // Its place among the LogicalParameters.

  // How many neighbouring tensor-parallel ranks hold the same slices. With `partial`, each computes
  // only a term of the gradient: they share a KV head.
  int copies = 1;
  bool partial = false;

  // The rank's own matrix. What no slice covers is padding, and stays 0.
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<Slice> slices;
  int64_t offset = 0;  // In the unit's flat buffers, in elements.

  // If set, this row has no storage: the unit uses that parameter, and adds to its gradient.
  std::optional<ParameterRef> tie;

  // A tied tensor in a pipeline. The first and the last stage each have it, and add their
  // gradients.
  bool mirrored = false;

  // Whether what this rank's shard holds of it counts in the gradient norm and goes into
  // checkpoints. Each element of the logical model has exactly one owner.
  bool owner = false;

  // Random initial values are normal, with these.
  double mean = 0;
  double deviation = 0;

  bool decay() const { return shape.size() >= 2; }
  int64_t size() const { return rows * cols; }
  Box whole() const { return {{0, shape.size() == 2 ? shape[0] : 1}, {0, shape.back()}}; }

  // The logical tensor, a few whole rows at a time, for readers whose memory must stay small.
  std::vector<Box> Chunks() const;
};

// The order of each kind of unit's parameters. Those that a model may lack come last.
namespace embedding {
enum Index : uint8_t { kTokens, kPositions };
}
namespace gpt2 {
enum Index : uint8_t {
  kAttentionGain,
  kAttentionShift,
  kQkvWeight,
  kQkvBias,
  kAttentionOutWeight,
  kAttentionOutBias,
  kMlpGain,
  kMlpShift,
  kUpWeight,
  kUpBias,
  kDownWeight,
  kDownBias,
};
}
// Query, key and value lie together, as one matrix, and so do gate and up. Then come the biases
// that the model has, in the same order and in the same way.
namespace llama {
enum Index : uint8_t {
  kAttentionGain,
  kQuery,
  kKey,
  kValue,
  kAttentionOut,
  kMlpGain,
  kGate,
  kUp,
  kDown,
  kBiases
};
}
namespace head {
enum Index : uint8_t { kGain, kWeight, kShift };
}

// A box of a logical tensor, and where it starts in a unit's flat buffers. Its rows lie
// parameter->cols apart.
struct Piece {
  const Parameter* parameter;
  Box box;
  int64_t offset;
};

// A unit has one flat buffer of `size` elements for each role: weights, gradients, master weights
// and two moments. Its shards start at multiples of 256 bytes in all of them, and so do its
// parameters, but for those that are joined to the one before.
struct UnitLayout {
  enum Kind : uint8_t { kEmbedding, kBlock, kHead };

  Kind kind = kEmbedding;
  std::vector<Parameter> parameters;
  int64_t size = 0;
  Range
      shard;  // What this rank updates: under ZeRO one of the replicas' equal parts, and else all.

  // All that these elements of a flat buffer hold, apart from padding.
  std::vector<Piece> PiecesIn(Range elements) const;
};

using ParameterTable = std::vector<UnitLayout>;  // In the order of the forward pass.

// The units of the rank's stage. Requires a layout that fits the model.
ParameterTable MakeParameterTable(const v1::ModelConfig& model, const Position& position);

// How many tensor-parallel ranks share each KV head.
inline int KvCopies(const v1::ModelConfig& model, int ranks) {
  return std::max(ranks / model.kv_heads(), 1);
}

bool TensorDegreeFits(const v1::ModelConfig& model, int ranks);

// The tensors of the whole model. A tied one appears once.
std::vector<Parameter> LogicalParameters(const v1::ModelConfig& model);

}  // namespace lockstep
