#include "models/model.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

// The head takes tokens in chunks, so that their logits have about this many elements at most.
constexpr int64_t kLogitElements = int64_t{1} << 27;
// Each chunk reads and writes the head's whole gradient. With a vocabulary of 128,000, a GPU needs
// twice as many tokens for the product to take longer than that.
constexpr int64_t kLogitElementsOnGpu = int64_t{1} << 28;

}  // namespace

Model Model::Make(const v1::ResolvedJob& job, const ModelState& state, bool on_host,
                  MemoryPlan& plan) {
  const v1::ModelConfig& config = job.model();
  const bool llama = config.family() == v1::ModelConfig::FAMILY_LLAMA;
  const Axis tensor = state.position().tensor;
  const int64_t sequences = job.spec().batch().micro();
  const int64_t length = job.spec().data().sequence_length();
  const int64_t heads = config.heads() / tensor.size;
  const int64_t kv_heads = std::max(config.kv_heads() / tensor.size, 1);
  const Parameter words =
      MakeParameterTable(config, {.tensor = tensor}).front().parameters[embedding::kTokens];
  const Range vocabulary = words.slices.front().box.rows;
  Model model = {std::make_unique<Shared>(
      Shared{.config = config,
             .dtype = state.dtype(),
             .tokens = sequences * length,
             .length = length,
             .width = config.width(),
             .heads = heads,
             .kv_heads = kv_heads,
             .attention_width = heads * config.head_width(),
             .qkv_width = (heads + 2 * kv_heads) * config.head_width(),
             .mlp_width = ShareOf(config.mlp_width(), tensor).count,
             .vocabulary = {static_cast<int32_t>(vocabulary.first),
                            static_cast<int32_t>(vocabulary.count)},
             .epsilon = static_cast<float>(config.norm_epsilon()),
             .head_shares_table = config.tied_head() && state.position().last_stage()})};
  Shared& shared = *model.shared;

  const int64_t wide = std::max(shared.qkv_width, (llama ? 2 : 1) * shared.mlp_width);
  const auto scratch = [&](Tensor& one, int64_t rows, int64_t cols) {
    plan.Add(one, shared.dtype, rows, cols, Use::kActivations);
  };
  scratch(shared.d_normed, shared.tokens, shared.width);
  scratch(shared.d_narrow, shared.tokens,
          std::max(shared.attention_width, llama ? shared.mlp_width : 0));
  scratch(shared.d_wide, shared.tokens, wide);
  if (state.position().last_stage()) {
    const int64_t elements =
        on_host || job.first_gpu_arithmetic() ? kLogitElements : kLogitElementsOnGpu;
    const int64_t chunk =
        std::min(shared.tokens, std::max<int64_t>(elements / words.rows / 128, 1) * 128);
    scratch(shared.logits, chunk, words.rows);
    plan.Add(shared.logit_statistics, DType::kF32, tensor.size * chunk, 3, Use::kActivations);
  }
  if (llama) {
    plan.Add(shared.angles, DType::kF32, length, config.head_width());
    plan.Add(shared.host_angles, DType::kF32, length, config.head_width(), Use::kHost);
  }

  model.boundary = shared.Activation(shared.width);
  model.workload = {.dtype = state.dtype(),
                    .sequences = sequences,
                    .length = length,
                    .heads = heads,
                    .head_width = config.head_width(),
                    .widest = std::max({wide, shared.width, words.rows}),
                    .largest_scan = std::ranges::max(state.table(), {}, &UnitLayout::size).size,
                    .norm_width = shared.width,
                    .kv_heads = kv_heads};
  for (const UnitLayout& unit : state.table()) {
    const auto block = llama ? MakeLlamaBlock : MakeGpt2Block;
    model.units.push_back((unit.kind == UnitLayout::kEmbedding ? MakeEmbedding
                           : unit.kind == UnitLayout::kHead    ? MakeHead
                                                               : block)(shared));
  }
  return model;
}

void Model::QueueConstants(Stream& stream) const {
  if (!shared->angles) return;
  const auto& frequencies = shared->config.rope_frequencies();
  for (int64_t position = 0; position < shared->length; ++position) {
    const std::span<float> row = HostValues<float>(shared->host_angles.Rows(position, 1));
    for (int pair = 0; pair < frequencies.size(); ++pair) {
      row[pair] = static_cast<float>(std::cos(position * frequencies[pair]));
      row[frequencies.size() + pair] = static_cast<float>(std::sin(position * frequencies[pair]));
    }
  }
  stream.Run(op::Copy{shared->host_angles, shared->angles});
}

}  // namespace lockstep
