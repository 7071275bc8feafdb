#include "models/parameter_table.h"

#include <map>

#include "base/testing.h"

namespace lockstep {
namespace {

v1::ModelConfig Gpt2(int layers, int width, int heads, int mlp_width, int vocabulary,
                     int positions) {
  v1::ModelConfig model;
  model.set_layers(layers);
  model.set_width(width);
  model.set_heads(heads);
  model.set_mlp_width(mlp_width);
  model.set_vocabulary(vocabulary);
  model.set_positions(positions);
  model.set_tied_head(true);
  return model;
}

TEST(ParameterTable, CountsGpt2AsPublished) {
  int64_t total = 0;
  for (const Parameter& p : LogicalParameters(Gpt2(12, 768, 12, 3072, 50257, 1024)))
    total += p.whole().size();
  EXPECT_EQ(total, 124'439'808);
}

TEST(ParameterTable, EveryElementHasExactlyOneOwnerInEveryLayout) {
  v1::ModelConfig llama = Gpt2(3, 12, 6, 17, 67, 5);
  llama.set_family(v1::ModelConfig::FAMILY_LLAMA);
  llama.set_kv_heads(1);
  llama.set_head_width(4);
  llama.set_qkv_bias(true);
  for (const v1::ModelConfig& model :
       {Gpt2(3, 12, 6, 17, 2, 5), Gpt2(3, 12, 6, 17, 67, 5), llama}) {
    for (const auto [tensor, data, pipeline, zero] :
         {std::array{1, 1, 1, 0}, {2, 1, 3, 0}, {3, 2, 2, 1}, {6, 7, 1, 0}, {2, 7, 1, 3}}) {
      const std::vector<Parameter> logical = LogicalParameters(model);
      std::map<std::string, std::vector<int>> owners;
      for (const Parameter& p : logical) owners[p.name].resize(p.whole().size());
      for (int rank = 0; rank < tensor * data * pipeline; ++rank) {
        const Position position = {{rank % tensor, tensor},
                                   {rank / tensor % data, data},
                                   {rank / tensor / data, pipeline},
                                   zero};
        for (const UnitLayout& unit : MakeParameterTable(model, position)) {
          for (const auto& [p, box, offset] : unit.PiecesIn(unit.shard)) {
            EXPECT_EQ(((model.qkv_bias() ? 0 : p->offset) | unit.shard.first) * 2 % 256, 0);
            EXPECT_EQ(logical.at(p->id).name, p->name);
            for (int64_t i = 0; i < box.size() && p->owner; ++i)
              ++owners.at(p->name).at((box.rows.first + i / box.cols.count) * p->shape.back() +
                                      box.cols.first + i % box.cols.count);
          }
        }
      }
      for (const auto& [name, counts] : owners) EXPECT_THAT(counts, testing::Each(1)) << name;
    }
  }
}

}  // namespace
}  // namespace lockstep
