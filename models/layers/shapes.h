// The parameters that each kind of layer declares, and how tensor parallelism splits them.
//
// A shape is a pure function of a layer's config and a rank's place in its tensor-parallel group.
// The parameter table gives these parameters their places, and the layers find them there by name.
// Shapes are apart from the layers so that a program that only plans or exports links no kernels.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "job/layout.h"
#include "models/architecture.h"
#include "models/parameter.h"

namespace lockstep {

// The parameters that an op takes as one tensor: one, or several that are joined, or none if the
// layer has no such tensor.
using Parameters = std::vector<Parameter>;

inline int64_t RoundUp(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// With more tensor-parallel ranks than KV heads, this many neighbours share each KV head.
inline int RanksPerKvHead(int kv_heads, int ranks) { return std::max(ranks / kv_heads, 1); }

// Every tensor-parallel rank holds the whole of a norm.
struct NormShape {
  NormShape(const NormConfig& config, int64_t width, Axis tensor);

  Parameters gain;   // [width]
  Parameters shift;  // [width]
};

// The low-rank adapters of one linear layer. Their A matrices are joined, so that one GEMM reads
// the layer's input for all of them. A rank holds the columns of A for its own inputs, and the rows
// of B for its own outputs. So one of the two is whole on every rank, and gets a term of its
// gradient there.
struct AdapterShape {
  struct Part {
    Parameter b;               // [outputs, rank]
    int64_t first_output = 0;  // Among the rank's own outputs of the layer.
    double scale = 0;
  };

  Parameters a;  // [rank, inputs] for each part
  std::vector<Part> parts;
};

struct LinearShape {
  // The outputs of one part of a column-parallel layer, and how many ranks compute each share.
  struct Part {
    int64_t outputs = 0;
    int copies = 1;
  };

  // A rank computes its share of each part's outputs, from all of the inputs.
  static LinearShape ColumnParallel(const LinearConfig& config, int64_t inputs,
                                    const std::vector<Part>& parts, Axis tensor);

  // A rank computes one term of all the outputs, from its share of the inputs.
  static LinearShape RowParallel(const LinearConfig& config, int64_t inputs, int64_t outputs,
                                 Axis tensor);

  LinearConfig::Format format = LinearConfig::kLinear;
  int64_t inputs = 0;  // These two are the rank's own.
  int64_t outputs = 0;
  Parameters weight;
  Parameters bias;
  AdapterShape adapter;
};

// A rank computes its share of the heads.
struct AttentionShape {
  AttentionShape(const AttentionConfig& config, const Architecture& model, Axis tensor);

  int64_t heads;  // These two are the rank's own.
  int64_t kv_heads;
  LinearShape qkv;
  Parameters query_gain;  // These two are [head width].
  Parameters key_gain;
  LinearShape out;
};

struct MlpShape {
  MlpShape(const MlpConfig& config, int64_t model_width, Axis tensor);

  LinearShape up;
  LinearShape down;
};

// A rank holds the rows of its share of the vocabulary, and all of the positions.
struct EmbeddingShape {
  EmbeddingShape(const Architecture& model, Axis tensor);

  Parameters tokens;     // [vocabulary, width]
  Parameters positions;  // [positions, width]
};

struct HeadShape {
  HeadShape(const Architecture& model, Axis tensor);

  NormShape norm;
  Parameters weight;  // [vocabulary, width]. If the head is tied, it is the embedding's table.
};

// How many rows a rank's part of the embedding or the head has, padding included.
int64_t PaddedVocabularyShare(const Architecture& model, Axis tensor);

// Each lists one unit's parameters, in the order in which they are numbered and laid out.
Parameters EmbeddingParameters(const Architecture& model, Axis tensor);
Parameters BlockParameters(const Architecture& model, const BlockConfig& block, Axis tensor);
Parameters HeadParameters(const Architecture& model, Axis tensor);

}  // namespace lockstep
