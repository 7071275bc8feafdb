// A pre-norm transformer block: x += attention(norm(x)), and then x += mlp(norm(x)).
#include "models/layers/attention.h"
#include "models/layers/mlp.h"
#include "models/layers/norm.h"
#include "models/layers/output_norm.h"
#include "models/layers/unit.h"

namespace lockstep {
namespace {

class Block final : public Unit {
 public:
  Block(const BlockConfig& config, LayerBuilder& builder)
      : attention_norm_(config.attention_norm, builder),
        attention_(config.attention, builder),
        attention_output_norm_(config.attention_output_norm, builder),
        mlp_norm_(config.mlp_norm, builder),
        mlp_(config.mlp, builder),
        mlp_output_norm_(config.mlp_output_norm, builder),
        middle_(builder.Save(builder.Activations(builder.model().width))) {}

  // Each half leaves its residual sum to the norm that comes next.
  Residual Forward(const Pass& pass, Residual residual, Tensor x, Tensor y) const override {
    const Tensor middle = pass[middle_];
    attention_norm_.Forward(pass, residual, x);
    Tensor bias = attention_.Forward(pass, attention_norm_.Output(pass),
                                     attention_output_norm_.Input(pass, middle));
    bias = attention_output_norm_.Forward(pass, bias, middle);
    mlp_norm_.Forward(pass, Residual{x, bias}, middle);
    bias = mlp_.Forward(pass, mlp_norm_.Output(pass), mlp_output_norm_.Input(pass, y));
    bias = mlp_output_norm_.Forward(pass, bias, y);
    return Residual{middle, bias};
  }

  // Each norm adds its half's gradient to the one that flows along the residual stream.
  void Backward(const Pass& pass, Tensor x, Tensor d_hidden) const override {
    const Tensor d_mlp = mlp_output_norm_.Backward(pass, d_hidden);
    mlp_.Backward(pass, mlp_norm_.Output(pass), d_mlp, mlp_norm_.OutputGradient(pass));
    mlp_norm_.Backward(pass, pass[middle_], /*d_residual=*/d_hidden, /*d_x=*/d_hidden);
    const Tensor d_attention = attention_output_norm_.Backward(pass, d_hidden);
    attention_.Backward(pass, attention_norm_.Output(pass), d_attention,
                        attention_norm_.OutputGradient(pass));
    attention_norm_.Backward(pass, x, /*d_residual=*/d_hidden, /*d_x=*/d_hidden);
  }

 private:
  const Norm attention_norm_;
  const Attention attention_;
  const OutputNorm attention_output_norm_;
  const Norm mlp_norm_;
  const Mlp mlp_;
  const OutputNorm mlp_output_norm_;
  const TensorHandle middle_;  // The residual stream between the two halves.
};

}  // namespace

std::unique_ptr<Unit> MakeBlock(const BlockConfig& config, LayerBuilder& builder) {
  return std::make_unique<Block>(config, builder);
}

}  // namespace lockstep
