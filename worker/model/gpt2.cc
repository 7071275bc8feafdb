#include "worker/model/gpt2.h"

#include <algorithm>
#include <utility>

namespace lockstep {
namespace {

using op::WeightLayout;

// The head takes tokens in chunks, so that their logits have about this many elements at most.
constexpr int64_t kLogitElements = int64_t{1} << 27;

// What all units share: this rank's sizes, and scratch that lives only within one call.
struct Shared {
  DType dtype;
  int64_t tokens;  // In a micro-batch.
  int64_t length;
  int64_t width;
  int64_t heads;
  int64_t attention_width;
  int64_t mlp_width;
  op::VocabularyRange vocabulary;
  float epsilon;

  Tensor d_normed;    // [tokens, width]
  Tensor d_attended;  // [tokens, attention_width]
  Tensor d_wide;      // The gradient of qkv, or of the MLP's middle.
  Tensor logits;
  Tensor logit_statistics;

  TensorShape Activation(int64_t cols) const { return {dtype, tokens, cols}; }
  TensorShape Statistics(int64_t cols) const { return {DType::kF32, tokens, cols}; }
};

class Gpt2Unit : public Unit {
 public:
  explicit Gpt2Unit(std::shared_ptr<const Shared> shared) : shared_(std::move(shared)) {}

 protected:
  const std::shared_ptr<const Shared> shared_;
};

class Embedding final : public Gpt2Unit {
 public:
  using Gpt2Unit::Gpt2Unit;

  std::vector<TensorShape> SavedShapes() const override { return {}; }

  void Forward(const Pass& pass, Tensor y) const override {
    pass.stream.Run(op::Embedding{.ids = pass.batch.ids,
                                  .length = shared_->length,
                                  .range = shared_->vocabulary,
                                  .table = pass.weights[embedding::kTokens],
                                  .positions = pass.weights[embedding::kPositions],
                                  .y = y});
    pass.tensor_group.AllReduce(pass.stream, y);
  }

  void Backward(const Pass& pass, ModelState::View gradients, Tensor flow) const override {
    pass.stream.Run(op::EmbeddingBackward{.ids = pass.batch.ids,
                                          .order = pass.batch.order,
                                          .length = shared_->length,
                                          .range = shared_->vocabulary,
                                          .d_y = flow,
                                          .d_table = gradients[embedding::kTokens],
                                          .d_positions = gradients[embedding::kPositions]});
  }
};

// Each half is a column-parallel linear, work on this rank's columns alone, and a row-parallel
// linear. So each half needs one all-reduce going forward, and one going back.
class Block final : public Gpt2Unit {
 public:
  using Gpt2Unit::Gpt2Unit;

  std::vector<TensorShape> SavedShapes() const override {
    std::vector<TensorShape> shapes(kSavedCount, shared_->Activation(shared_->width));
    shapes[kQkv] = shared_->Activation(3 * shared_->attention_width);
    shapes[kAttended] = shared_->Activation(shared_->attention_width);
    shapes[kUp] = shapes[kActivated] = shared_->Activation(shared_->mlp_width);
    shapes[kAttentionStatistics] = shapes[kMlpStatistics] = shared_->Statistics(2);
    shapes[kLogSumExp] = shared_->Statistics(shared_->heads);
    return shapes;
  }

  void Forward(const Pass& pass, Tensor y) const override {
    using enum block::Index;
    const auto& [stream, group, batch, w, x, saved] = pass;

    stream.Run(op::ResidualNorm{.x = x,
                                .gain = w[kAttentionGain],
                                .shift = w[kAttentionShift],
                                .epsilon = shared_->epsilon,
                                .y = saved[kAttentionInput],
                                .statistics = saved[kAttentionStatistics]});
    stream.Run(op::Linear{.x = saved[kAttentionInput],
                          .weight = w[kQkvWeight],
                          .bias = w[kQkvBias],
                          .y = saved[kQkv]});
    stream.Run(Attention(saved));
    stream.Run(
        op::Linear{.x = saved[kAttended], .weight = w[kAttentionOutWeight], .y = saved[kMiddle]});
    group.AllReduce(stream, saved[kMiddle]);

    // A row-parallel layer's bias is added after the all-reduce, or each rank would add it once.
    stream.Run(op::ResidualNorm{.x = x,
                                .branch = saved[kMiddle],
                                .bias = w[kAttentionOutBias],
                                .sum = saved[kMiddle],
                                .gain = w[kMlpGain],
                                .shift = w[kMlpShift],
                                .epsilon = shared_->epsilon,
                                .y = saved[kMlpInput],
                                .statistics = saved[kMlpStatistics]});
    stream.Run(op::Linear{.x = saved[kMlpInput],
                          .weight = w[kUpWeight],
                          .bias = w[kUpBias],
                          .y = saved[kUp],
                          .activated = saved[kActivated]});
    stream.Run(op::Linear{.x = saved[kActivated], .weight = w[kDownWeight], .y = y});
    group.AllReduce(stream, y);
    stream.Run(op::ResidualNorm{.x = saved[kMiddle], .branch = y, .bias = w[kDownBias], .sum = y});
  }

  void Backward(const Pass& pass, ModelState::View gradients, Tensor flow) const override {
    using enum block::Index;
    Stream& stream = pass.stream;
    const std::span<const Tensor> saved = pass.saved;
    const ModelState::View w = pass.weights;
    const auto linear = [&](Saved input, block::Index weight, block::Index bias, Tensor d_y,
                            Tensor d_x) {
      stream.Run(op::LinearBackward{.x = saved[input],
                                    .weight = w[weight],
                                    .d_y = d_y,
                                    .d_x = d_x,
                                    .d_weight = gradients[weight],
                                    .d_bias = gradients[bias]});
    };
    const auto norm = [&](Tensor input, Saved statistics, block::Index gain, block::Index shift) {
      pass.tensor_group.AllReduce(stream, shared_->d_normed);
      stream.Run(op::NormBackward{.x = input,
                                  .statistics = saved[statistics],
                                  .gain = w[gain],
                                  .d_y = shared_->d_normed,
                                  .d_residual = flow,
                                  .d_x = flow,
                                  .d_gain = gradients[gain],
                                  .d_shift = gradients[shift]});
    };

    const Tensor d_up = shared_->d_wide.View(0, shared_->tokens, shared_->mlp_width);
    linear(kActivated, kDownWeight, kDownBias, flow, d_up);
    stream.Run(op::GeluBackward{.y = saved[kUp], .gradient = d_up});
    linear(kMlpInput, kUpWeight, kUpBias, d_up, shared_->d_normed);
    norm(saved[kMiddle], kMlpStatistics, kMlpGain, kMlpShift);

    const Tensor d_qkv = shared_->d_wide.View(0, shared_->tokens, 3 * shared_->attention_width);
    linear(kAttended, kAttentionOutWeight, kAttentionOutBias, flow, shared_->d_attended);
    stream.Run(op::AttentionBackward{
        .forward = Attention(saved), .d_y = shared_->d_attended, .d_qkv = d_qkv});
    linear(kAttentionInput, kQkvWeight, kQkvBias, d_qkv, shared_->d_normed);
    norm(pass.x, kAttentionStatistics, kAttentionGain, kAttentionShift);
  }

 private:
  enum Saved : uint8_t {
    kAttentionInput,
    kAttentionStatistics,
    kQkv,
    kAttended,
    kLogSumExp,
    kMiddle,  // The residual stream between the two halves.
    kMlpInput,
    kMlpStatistics,
    kUp,
    kActivated,
    kSavedCount,
  };

  op::Attention Attention(std::span<const Tensor> saved) const {
    return {.qkv = saved[kQkv],
            .length = shared_->length,
            .heads = shared_->heads,
            .y = saved[kAttended],
            .log_sum_exp = saved[kLogSumExp]};
  }
};

// The logits are too large to keep and too costly to compute twice. So they, the loss and their
// gradient are all computed in the backward pass, a chunk of tokens at a time.
class Head final : public Gpt2Unit {
 public:
  using Gpt2Unit::Gpt2Unit;

  std::vector<TensorShape> SavedShapes() const override {
    return {shared_->Activation(shared_->width), shared_->Statistics(2)};
  }

  void Forward(const Pass& pass, Tensor) const override {
    pass.stream.Run(op::ResidualNorm{.x = pass.x,
                                     .gain = pass.weights[head::kGain],
                                     .shift = pass.weights[head::kShift],
                                     .epsilon = shared_->epsilon,
                                     .y = pass.saved[kNormed],
                                     .statistics = pass.saved[kStatistics]});
  }

  void Backward(const Pass& pass, ModelState::View gradients, Tensor flow) const override {
    const auto& [stream, group, batch, w, x, saved] = pass;
    for (int64_t first = 0; first < shared_->tokens; first += shared_->logits.rows()) {
      const int64_t count = std::min(shared_->logits.rows(), shared_->tokens - first);
      const Tensor normed = saved[kNormed].Rows(first, count);
      const Tensor targets = batch.targets.Elements(first, count);
      const Tensor logits = shared_->logits.Rows(0, count);
      const Tensor statistics = shared_->logit_statistics.Rows(0, group.axis().size * count);

      stream.Run(op::Linear{
          .x = normed, .weight = w[head::kWeight], .layout = WeightLayout::kOutIn, .y = logits});
      stream.Run(
          op::LogitStatistics{.logits = logits,
                              .targets = targets,
                              .range = shared_->vocabulary,
                              .statistics = statistics.Rows(group.axis().index * count, count)});
      group.AllGather(stream, statistics);
      stream.Run(op::CrossEntropy{.logits = logits,
                                  .targets = targets,
                                  .range = shared_->vocabulary,
                                  .statistics = statistics,
                                  .gradient_scale = batch.gradient_scale,
                                  .losses = batch.losses.Elements(first, count)});
      stream.Run(op::LinearBackward{.x = normed,
                                    .weight = w[head::kWeight],
                                    .layout = WeightLayout::kOutIn,
                                    .d_y = logits,
                                    .d_x = shared_->d_normed.Rows(first, count),
                                    .d_weight = gradients[head::kWeight]});
    }
    group.AllReduce(stream, shared_->d_normed);
    stream.Run(op::NormBackward{.x = x,
                                .statistics = saved[kStatistics],
                                .gain = w[head::kGain],
                                .d_y = shared_->d_normed,
                                .d_x = flow,
                                .d_gain = gradients[head::kGain],
                                .d_shift = gradients[head::kShift]});
  }

 private:
  enum Saved : uint8_t { kNormed, kStatistics };
};

}  // namespace

Model MakeGpt2(const v1::ResolvedJob& job, Axis tensor, const ModelState& state, MemoryPlan& plan) {
  const v1::ModelConfig& config = job.model();
  const int64_t sequences = job.spec().batch().micro();
  const int64_t length = job.spec().data().sequence_length();
  const Parameter words =
      MakeParameterTable(config, {.tensor = tensor}).front().parameters[embedding::kTokens];
  const Range vocabulary = words.slices.front().box.rows;
  const auto shared =
      std::make_shared<Shared>(Shared{.dtype = state.dtype(),
                                      .tokens = sequences * length,
                                      .length = length,
                                      .width = config.width(),
                                      .heads = config.heads() / tensor.size,
                                      .attention_width = config.width() / tensor.size,
                                      .mlp_width = ShareOf(config.mlp_width(), tensor).count,
                                      .vocabulary = {static_cast<int32_t>(vocabulary.first),
                                                     static_cast<int32_t>(vocabulary.count)},
                                      .epsilon = static_cast<float>(config.norm_epsilon())});

  const int64_t wide = std::max(3 * shared->attention_width, shared->mlp_width);
  const int64_t chunk =
      std::min(shared->tokens, std::max<int64_t>(kLogitElements / words.rows / 128, 1) * 128);
  plan.Add(shared->d_normed, state.dtype(), shared->tokens, shared->width, Use::kActivations);
  plan.Add(shared->d_attended, state.dtype(), shared->tokens, shared->attention_width,
           Use::kActivations);
  plan.Add(shared->d_wide, state.dtype(), shared->tokens, wide, Use::kActivations);
  if (state.position().last_stage()) {
    plan.Add(shared->logits, state.dtype(), chunk, words.rows, Use::kActivations);
    plan.Add(shared->logit_statistics, DType::kF32, tensor.size * chunk, 3, Use::kActivations);
  }

  Model model = {
      .boundary = shared->Activation(shared->width),
      .workload = {.dtype = state.dtype(),
                   .sequences = sequences,
                   .length = length,
                   .heads = shared->heads,
                   .head_width = config.width() / config.heads(),
                   .widest = std::max({wide, shared->width, words.rows}),
                   .largest_scan = std::ranges::max(state.table(), {}, &UnitLayout::size).size}};
  for (const UnitLayout& unit : state.table()) {
    if (unit.kind == UnitLayout::kEmbedding)
      model.units.push_back(std::make_unique<Embedding>(shared));
    if (unit.kind == UnitLayout::kBlock) model.units.push_back(std::make_unique<Block>(shared));
    if (unit.kind == UnitLayout::kHead) model.units.push_back(std::make_unique<Head>(shared));
  }
  return model;
}

}  // namespace lockstep
