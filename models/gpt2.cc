// GPT-2's block.
#include "models/shared.h"

namespace lockstep {
namespace {

// Each half is a column-parallel linear, work on this rank's columns alone, and a row-parallel
// linear. So each half needs one all-reduce going forward, and one going back.
class Block final : public Unit {
 public:
  explicit Block(const Shared& shared) : shared_(shared) {}

  std::vector<TensorShape> SavedShapes() const override {
    std::vector<TensorShape> shapes(kSavedCount, shared_.Activation(shared_.width));
    shapes[kQkv] = shared_.Activation(3 * shared_.attention_width);
    shapes[kAttended] = shared_.Activation(shared_.attention_width);
    shapes[kUp] = shapes[kActivated] = shared_.Activation(shared_.mlp_width);
    shapes[kAttentionStatistics] = shapes[kMlpStatistics] = shared_.Statistics(2);
    shapes[kLogSumExp] = shared_.Statistics(shared_.heads);
    return shapes;
  }

  Residual Forward(const Pass& pass, Residual residual, Tensor y) const override {
    using enum gpt2::Index;
    const auto& [stream, group, batch, w, x, saved] = pass;

    stream.Run(shared_.Norm(residual, x, w[kAttentionGain], w[kAttentionShift],
                            saved[kAttentionInput], saved[kAttentionStatistics]));
    stream.Run(op::Linear{.x = saved[kAttentionInput],
                          .weight = w[kQkvWeight],
                          .bias = w[kQkvBias],
                          .y = saved[kQkv]});
    stream.Run(Attention(saved));
    stream.Run(
        op::Linear{.x = saved[kAttended], .weight = w[kAttentionOutWeight], .y = saved[kMiddle]});
    group.AllReduce(stream, saved[kMiddle]);

    // A row-parallel layer's bias is added after the all-reduce, or each rank would add it once.
    stream.Run(shared_.Norm({x, w[kAttentionOutBias]}, saved[kMiddle], w[kMlpGain], w[kMlpShift],
                            saved[kMlpInput], saved[kMlpStatistics]));
    stream.Run(op::Linear{.x = saved[kMlpInput],
                          .weight = w[kUpWeight],
                          .bias = w[kUpBias],
                          .y = saved[kUp],
                          .activated = saved[kActivated]});
    stream.Run(op::Linear{.x = saved[kActivated], .weight = w[kDownWeight], .y = y});
    group.AllReduce(stream, y);
    return {saved[kMiddle], w[kDownBias]};
  }

  void Backward(const Pass& pass, ModelState::View gradients, op::Write write,
                Tensor flow) const override {
    using enum gpt2::Index;
    Stream& stream = pass.stream;
    const std::span<const Tensor> saved = pass.saved;
    const ModelState::View w = pass.weights;
    const auto linear = [&](Saved input, gpt2::Index weight, Tensor d_bias, Tensor d_y,
                            Tensor d_x) {
      return op::LinearBackward{.x = saved[input],
                                .weight = w[weight],
                                .d_y = d_y,
                                .d_x = d_x,
                                .d_weight = gradients[weight],
                                .d_bias = d_bias,
                                .write = write};
    };
    const auto norm = [&](Tensor input, Saved statistics, gpt2::Index gain, gpt2::Index shift) {
      pass.tensor_group.AllReduce(stream, shared_.d_normed);
      stream.Run(op::NormBackward{.x = input,
                                  .statistics = saved[statistics],
                                  .gain = w[gain],
                                  .d_y = shared_.d_normed,
                                  .d_residual = flow,
                                  .d_x = flow,
                                  .d_gain = gradients[gain],
                                  .d_shift = gradients[shift],
                                  .write = write,
                                  .centered = true});
    };

    const Tensor d_up = shared_.d_wide.View(0, shared_.tokens, shared_.mlp_width);
    stream.Run(op::LinearGeluBackward{
        linear(kActivated, kDownWeight, gradients[kDownBias], flow, d_up),
        {.y = saved[kUp], .gradient = d_up, .d_bias = gradients[kUpBias], .write = write}});
    stream.Run(linear(kMlpInput, kUpWeight, Tensor(), d_up, shared_.d_normed));
    norm(saved[kMiddle], kMlpStatistics, kMlpGain, kMlpShift);

    const Tensor d_attended = shared_.d_narrow.View(0, shared_.tokens, shared_.attention_width);
    const Tensor d_qkv = shared_.d_wide.View(0, shared_.tokens, 3 * shared_.attention_width);
    stream.Run(
        linear(kAttended, kAttentionOutWeight, gradients[kAttentionOutBias], flow, d_attended));
    stream.Run(
        op::AttentionBackward{.forward = Attention(saved), .d_y = d_attended, .d_qkv = d_qkv});
    stream.Run(linear(kAttentionInput, kQkvWeight, gradients[kQkvBias], d_qkv, shared_.d_normed));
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
            .length = shared_.length,
            .heads = shared_.heads,
            .y = saved[kAttended],
            .log_sum_exp = saved[kLogSumExp]};
  }

  const Shared& shared_;
};

}  // namespace

std::unique_ptr<Unit> MakeGpt2Block(const Shared& shared) {
  return std::make_unique<Block>(shared);
}

}  // namespace lockstep
