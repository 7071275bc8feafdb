#include "models/parameter_table.h"

#include <map>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/testing.h"
#include "models/family.h"

namespace lockstep {
namespace {

v1::ModelConfig Gpt2(int layers, int width, int heads, int mlp_width, int vocabulary,
                     int positions) {
  v1::ModelConfig model;
  model.set_family(v1::ModelConfig::FAMILY_GPT2);
  model.set_layers(layers);
  model.set_width(width);
  model.set_heads(heads);
  model.set_mlp_width(mlp_width);
  model.set_vocabulary(vocabulary);
  model.set_positions(positions);
  model.set_tied_head(true);
  return model;
}

v1::ModelConfig LlamaWithBiases(int layers) {
  v1::ModelConfig llama = Gpt2(layers, 12, 6, 17, 67, 5);
  llama.set_family(v1::ModelConfig::FAMILY_LLAMA);
  llama.set_kv_heads(1);
  llama.set_head_width(4);
  llama.set_qkv_bias(true);
  llama.set_out_bias(true);
  llama.set_mlp_bias(true);
  return llama;
}

// Calls `visit` with the units of all ranks, in one layout after another.
void ForEachLayout(const v1::ModelConfig& model,
                   const std::function<void(const std::vector<UnitLayout>&)>& visit) {
  for (const auto [tensor, data, pipeline, zero, zero_group] : {std::array{1, 1, 1, 0, 0},
                                                                {2, 1, 3, 0, 0},
                                                                {3, 2, 2, 1, 0},
                                                                {6, 7, 1, 0, 0},
                                                                {2, 7, 1, 3, 0},
                                                                {2, 6, 2, 1, 3}}) {
    v1::ParallelSpec parallel;
    parallel.set_tensor(tensor);
    parallel.set_data(data);
    parallel.set_pipeline(pipeline);
    parallel.set_zero(zero);
    parallel.set_zero_group(zero_group);
    std::vector<UnitLayout> units;
    for (int rank = 0; rank < tensor * data * pipeline; ++rank) {
      const Position position = Position::OfRank(rank, parallel);
      std::ranges::move(MakeParameterTable(model, position), std::back_inserter(units));
    }
    visit(units);
  }
}

std::string NamesInOrder(const v1::ModelConfig& model, std::string_view block_prefix) {
  return absl::StrJoin(LogicalParameters(model), " ", [&](std::string* out, const Parameter& p) {
    *out += absl::StripPrefix(p.name, block_prefix);
  });
}

TEST(ParameterTable, CountsGpt2AsPublished) {
  int64_t total = 0;
  for (const Parameter& p : LogicalParameters(Gpt2(12, 768, 12, 3072, 50257, 1024)))
    total += p.whole().size();
  EXPECT_EQ(total, 124'439'808);
}

// Records name parameters by their number.
TEST(ParameterTable, NumbersParametersAsReleased) {
  v1::ModelConfig untied = Gpt2(1, 12, 6, 17, 67, 5);
  untied.set_tied_head(false);
  EXPECT_EQ(NamesInOrder(untied, "transformer.h.0."),
            "transformer.wte.weight transformer.wpe.weight ln_1.weight ln_1.bias "
            "attn.c_attn.weight attn.c_attn.bias attn.c_proj.weight attn.c_proj.bias ln_2.weight "
            "ln_2.bias mlp.c_fc.weight mlp.c_fc.bias mlp.c_proj.weight mlp.c_proj.bias "
            "transformer.ln_f.weight lm_head.weight transformer.ln_f.bias");
  EXPECT_EQ(NamesInOrder(LlamaWithBiases(1), "model.layers.0."),
            "model.embed_tokens.weight input_layernorm.weight self_attn.q_proj.weight "
            "self_attn.k_proj.weight self_attn.v_proj.weight self_attn.o_proj.weight "
            "post_attention_layernorm.weight mlp.gate_proj.weight mlp.up_proj.weight "
            "mlp.down_proj.weight self_attn.q_proj.bias self_attn.k_proj.bias "
            "self_attn.v_proj.bias self_attn.o_proj.bias mlp.gate_proj.bias mlp.up_proj.bias "
            "mlp.down_proj.bias model.norm.weight");
}

TEST(ParameterTable, EveryElementHasExactlyOneOwnerInEveryLayout) {
  for (const v1::ModelConfig& model :
       {Gpt2(3, 12, 6, 17, 2, 5), Gpt2(3, 12, 6, 17, 67, 5), LlamaWithBiases(3)}) {
    const std::vector<Parameter> logical = LogicalParameters(model);
    ForEachLayout(model, [&](const std::vector<UnitLayout>& units) {
      std::map<std::string, std::vector<int>> owners;
      for (const Parameter& p : logical) owners[p.name].resize(p.whole().size());
      for (const UnitLayout& unit : units) {
        for (const auto& [p, box, offset] : unit.trained.PiecesIn(unit.trained.shard)) {
          EXPECT_EQ(logical.at(p->id).name, p->name);
          for (int64_t i = 0; i < box.size() && p->owner; ++i) {
            const int64_t row = box.rows.first + i / box.cols.count;
            const int64_t col = box.cols.first + i % box.cols.count;
            ++owners.at(p->name).at(row * p->shape.back() + col);
          }
        }
      }
      for (const auto& [name, counts] : owners) EXPECT_THAT(counts, testing::Each(1)) << name;
    });
  }
}

TEST(ParameterTable, ShardsAndMatricesStartAt256BytesAndJoinedPartsLeaveNoGap) {
  constexpr int64_t kHalfPrecisionElements = 256 / 2;
  for (const v1::ModelConfig& model : {Gpt2(3, 12, 6, 17, 67, 5), LlamaWithBiases(3)}) {
    ForEachLayout(model, [](const std::vector<UnitLayout>& units) {
      for (const UnitLayout& unit : units) {
        EXPECT_EQ(unit.trained.shard.first % kHalfPrecisionElements, 0);
        int64_t end = 0;
        for (const Parameter& p : unit.trained.parameters) {
          const bool later_part = absl::StrContains(p.name, ".k_proj.") ||
                                  absl::StrContains(p.name, ".v_proj.") ||
                                  absl::StrContains(p.name, ".up_proj.");
          if (later_part) {
            EXPECT_EQ(p.offset, end) << p.name;
          } else {
            EXPECT_EQ(p.offset % kHalfPrecisionElements, 0) << p.name;
            EXPECT_GE(p.offset, end) << p.name;
          }
          end = p.offset + p.size();
        }
        EXPECT_LE(end, unit.trained.size);
      }
    });
  }
}

TEST(ParameterTable, OnePartOfAJoinedMatrixCannotBeFrozenAlone) {
  Architecture model = ArchitectureOf(LlamaWithBiases(1));
  model.frozen = {"*k_proj.weight"};
  EXPECT_DEATH(MakeParameterTable(model, Position()), "must be frozen together");
}

}  // namespace
}  // namespace lockstep
