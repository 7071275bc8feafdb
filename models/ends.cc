// The embedding and the head, of either family.
#include <algorithm>

#include "models/shared.h"

namespace lockstep {
namespace {

using op::WeightLayout;

class Embedding final : public Unit {
 public:
  explicit Embedding(const Shared& shared) : shared_(shared) {}

  std::vector<TensorShape> SavedShapes() const override { return {}; }

  Residual Forward(const Pass& pass, Residual, Tensor y) const override {
    pass.stream.Run(op::Embedding{.ids = pass.batch.ids,
                                  .length = shared_.length,
                                  .range = shared_.vocabulary,
                                  .table = pass.weights[embedding::kTokens],
                                  .positions = pass.weights[embedding::kPositions],
                                  .y = y});
    pass.tensor_group.AllReduce(pass.stream, y);
    return {};
  }

  void Backward(const Pass& pass, ModelState::View gradients, op::Write write,
                Tensor flow) const override {
    // A tied head has had its turn, and has set the whole of the table's gradient.
    const op::Write table_write = shared_.head_shares_table ? op::Write::kAdd : write;
    pass.stream.Run(op::EmbeddingBackward{.ids = pass.batch.learning_ids,
                                          .order = pass.batch.order,
                                          .length = shared_.length,
                                          .range = shared_.vocabulary,
                                          .d_y = flow,
                                          .d_table = gradients[embedding::kTokens],
                                          .d_positions = gradients[embedding::kPositions],
                                          .table_write = table_write,
                                          .positions_write = write});
  }

 private:
  const Shared& shared_;
};

// The logits are too large to keep and too costly to compute twice. So they, the loss and their
// gradient are all computed in the backward pass, a chunk of tokens at a time.
class Head final : public Unit {
 public:
  explicit Head(const Shared& shared) : shared_(shared) {}

  std::vector<TensorShape> SavedShapes() const override {
    return {shared_.Activation(shared_.width), shared_.Statistics(2)};
  }

  Residual Forward(const Pass& pass, Residual residual, Tensor) const override {
    pass.stream.Run(shared_.Norm(residual, pass.x, pass.weights[head::kGain],
                                 pass.weights[head::kShift], pass.saved[kNormed],
                                 pass.saved[kStatistics]));
    return {};
  }

  void Backward(const Pass& pass, ModelState::View gradients, op::Write write,
                Tensor flow) const override {
    const auto& [stream, group, batch, w, x, saved] = pass;
    for (int64_t first = 0; first < shared_.tokens; first += shared_.logits.rows()) {
      const Tensor d_logits = Score(pass, first);
      stream.Run(op::LinearBackward{.x = saved[kNormed].Rows(first, d_logits.rows()),
                                    .weight = w[head::kWeight],
                                    .layout = WeightLayout::kOutIn,
                                    .d_y = d_logits,
                                    .d_x = shared_.d_normed.Rows(first, d_logits.rows()),
                                    .d_weight = gradients[head::kWeight],
                                    .write = first == 0 ? write : op::Write::kAdd});
    }
    group.AllReduce(stream, shared_.d_normed);
    stream.Run(op::NormBackward{.x = x,
                                .statistics = saved[kStatistics],
                                .gain = w[head::kGain],
                                .d_y = shared_.d_normed,
                                .d_x = flow,
                                .d_gain = gradients[head::kGain],
                                .d_shift = gradients[head::kShift],
                                .write = write,
                                .centered = static_cast<bool>(w[head::kShift])});
  }

  Residual Evaluate(const Pass& pass, Residual residual, Tensor y) const override {
    Forward(pass, residual, y);
    for (int64_t first = 0; first < shared_.tokens; first += shared_.logits.rows())
      Score(pass, first);
    return {};
  }

 private:
  enum Saved : uint8_t { kNormed, kStatistics };

  // Writes the losses of the chunk of tokens from `first`, and returns the gradient of its logits.
  Tensor Score(const Pass& pass, int64_t first) const {
    const auto& [stream, group, batch, w, x, saved] = pass;
    const int64_t count = std::min(shared_.logits.rows(), shared_.tokens - first);
    const Tensor targets = batch.targets.Elements(first, count);
    const Tensor logits = shared_.logits.Rows(0, count);
    const Tensor statistics = shared_.logit_statistics.Rows(0, group.axis().size * count);
    stream.Run(op::Linear{.x = saved[kNormed].Rows(first, count),
                          .weight = w[head::kWeight],
                          .layout = WeightLayout::kOutIn,
                          .y = logits});
    stream.Run(
        op::LogitStatistics{.logits = logits,
                            .targets = targets,
                            .range = shared_.vocabulary,
                            .statistics = statistics.Rows(group.axis().index * count, count)});
    group.AllGather(stream, statistics);
    stream.Run(op::CrossEntropy{.logits = logits,
                                .targets = targets,
                                .range = shared_.vocabulary,
                                .statistics = statistics,
                                .gradient_scale = batch.gradient_scale,
                                .losses = batch.losses.Elements(first, count)});
    return logits;
  }

  const Shared& shared_;
};

}  // namespace

std::unique_ptr<Unit> MakeEmbedding(const Shared& shared) {
  return std::make_unique<Embedding>(shared);
}
std::unique_ptr<Unit> MakeHead(const Shared& shared) { return std::make_unique<Head>(shared); }

}  // namespace lockstep
