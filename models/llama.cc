// The block of Llama, Mistral and Qwen2.
#include "models/shared.h"

namespace lockstep {
namespace {

// As in GPT-2, each half is a column-parallel linear, work on this rank's columns, and a
// row-parallel one.
class Block final : public Unit {
 public:
  explicit Block(const Shared& shared) : shared_(shared) {
    int next = llama::kBiases;
    const auto layer = [&](int weight, int parts, bool biased) {
      return Layer{weight, parts, biased ? std::exchange(next, next + parts) : -1};
    };
    qkv_ = layer(llama::kQuery, 3, shared.config.qkv_bias());
    out_ = layer(llama::kAttentionOut, 1, shared.config.out_bias());
    gate_up_ = layer(llama::kGate, 2, shared.config.mlp_bias());
    down_ = layer(llama::kDown, 1, shared.config.mlp_bias());
  }

  std::vector<TensorShape> SavedShapes() const override {
    std::vector<TensorShape> shapes(kSavedCount, shared_.Activation(shared_.width));
    shapes[kQkv] = shared_.Activation(shared_.qkv_width);
    shapes[kAttended] = shared_.Activation(shared_.attention_width);
    shapes[kGateUp] = shared_.Activation(2 * shared_.mlp_width);
    shapes[kActivated] = shared_.Activation(shared_.mlp_width);
    shapes[kAttentionStatistics] = shapes[kMlpStatistics] = shared_.Statistics(2);
    shapes[kLogSumExp] = shared_.Statistics(shared_.heads);
    return shapes;
  }

  Residual Forward(const Pass& pass, Residual residual, Tensor y) const override {
    const auto& [stream, group, batch, w, x, saved] = pass;
    const auto linear = [&pass](Saved input, const Layer& layer, Tensor bias, Tensor out) {
      pass.stream.Run(op::Linear{pass.saved[input], layer.Weight(pass.weights),
                                 op::WeightLayout::kOutIn, bias, out});
    };

    stream.Run(shared_.Norm(residual, x, w[llama::kAttentionGain], /*shift=*/Tensor(),
                            saved[kAttentionInput], saved[kAttentionStatistics]));
    linear(kAttentionInput, qkv_, qkv_.Bias(w), saved[kQkv]);
    stream.Run(Rotation(saved[kQkv], /*backward=*/false));
    stream.Run(Attention(saved));
    linear(kAttended, out_, Tensor(), saved[kMiddle]);
    group.AllReduce(stream, saved[kMiddle]);

    stream.Run(shared_.Norm({x, out_.Bias(w)}, saved[kMiddle], w[llama::kMlpGain],
                            /*shift=*/Tensor(), saved[kMlpInput], saved[kMlpStatistics]));
    linear(kMlpInput, gate_up_, gate_up_.Bias(w), saved[kGateUp]);
    stream.Run(op::SwiGlu{saved[kGateUp], saved[kActivated]});
    linear(kActivated, down_, Tensor(), y);
    group.AllReduce(stream, y);
    return {saved[kMiddle], down_.Bias(w)};
  }

  void Backward(const Pass& pass, ModelState::View gradients, op::Write write,
                Tensor flow) const override {
    Stream& stream = pass.stream;
    const std::span<const Tensor> saved = pass.saved;
    const auto linear = [&](Saved input, const Layer& layer, Tensor d_y, Tensor d_x) {
      stream.Run(op::LinearBackward{saved[input], layer.Weight(pass.weights),
                                    op::WeightLayout::kOutIn, d_y, d_x, layer.Weight(gradients),
                                    layer.Bias(gradients), write});
    };
    const auto norm = [&](Tensor input, Saved statistics, llama::Index gain) {
      pass.tensor_group.AllReduce(stream, shared_.d_normed);
      stream.Run(op::NormBackward{input, saved[statistics], pass.weights[gain], shared_.d_normed,
                                  flow, flow, gradients[gain], /*d_shift=*/Tensor(), write});
    };
    const auto like = [&](const Tensor& scratch, Saved shape) {
      return scratch.View(0, shared_.tokens, saved[shape].cols());
    };

    const Tensor d_activated = like(shared_.d_narrow, kActivated),
                 d_gate_up = like(shared_.d_wide, kGateUp);
    linear(kActivated, down_, flow, d_activated);
    stream.Run(op::SwiGluBackward{saved[kGateUp], d_activated, d_gate_up});
    linear(kMlpInput, gate_up_, d_gate_up, shared_.d_normed);
    norm(saved[kMiddle], kMlpStatistics, llama::kMlpGain);

    const Tensor d_attended = like(shared_.d_narrow, kAttended), d_qkv = like(shared_.d_wide, kQkv);
    linear(kAttended, out_, flow, d_attended);
    stream.Run(op::AttentionBackward{Attention(saved), d_attended, d_qkv});
    stream.Run(Rotation(d_qkv, /*backward=*/true));
    linear(kAttentionInput, qkv_, d_qkv, shared_.d_normed);
    norm(pass.x, kAttentionStatistics, llama::kAttentionGain);
  }

 private:
  enum Saved : uint8_t {
    kAttentionInput,
    kAttentionStatistics,
    kQkv,  // After the rotation.
    kAttended,
    kLogSumExp,
    kMiddle,  // The residual stream between the two halves.
    kMlpInput,
    kMlpStatistics,
    kGateUp,
    kActivated,
    kSavedCount,
  };

  // A linear layer of several joined parameters, by the indexes of the first weight and bias.
  struct Layer {
    int weight, parts, bias;

    Tensor Weight(ModelState::View view) const { return view.Joined(weight, parts); }
    Tensor Bias(ModelState::View view) const {
      return bias < 0 ? Tensor() : view.Joined(bias, parts);
    }
  };

  op::Rotate Rotation(Tensor qkv, bool backward) const {
    return {qkv, shared_.heads + shared_.kv_heads, shared_.angles, backward};
  }
  op::Attention Attention(std::span<const Tensor> saved) const {
    return {saved[kQkv], shared_.length, shared_.heads, saved[kAttended], saved[kLogSumExp]};
  }

  const Shared& shared_;
  Layer qkv_, out_, gate_up_, down_;
};

}  // namespace

std::unique_ptr<Unit> MakeLlamaBlock(const Shared& shared) {
  return std::make_unique<Block>(shared);
}

}  // namespace lockstep
