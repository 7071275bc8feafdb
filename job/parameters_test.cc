#include "job/parameters.h"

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
  for (const int vocabulary : {2, 67}) {
    const v1::ModelConfig model = Gpt2(3, 12, 6, 17, vocabulary, 5);
    for (const auto [tensor, data] : {std::pair{1, 1}, {2, 1}, {3, 2}, {6, 7}}) {
      std::map<std::string, std::vector<int>> owners;
      for (const Parameter& p : LogicalParameters(model)) owners[p.name].resize(p.whole().size());
      for (int rank = 0; rank < tensor * data; ++rank) {
        for (const UnitLayout& unit :
             MakeParameterTable(model, {{rank % tensor, tensor}, {rank / tensor, data}})) {
          for (const Parameter& p : unit.parameters) {
            EXPECT_EQ(p.offset * 2 % 256, 0);
            if (!p.owner) continue;
            EXPECT_LE(p.offset + p.size(), unit.size);
            for (const auto& [box, local_col] : p.slices) {
              for (int64_t i = 0; i < box.size(); ++i) {
                ++owners.at(p.name).at((box.rows.first + i / box.cols.count) * p.shape.back() +
                                       box.cols.first + i % box.cols.count);
              }
            }
          }
        }
      }
      for (const auto& [name, counts] : owners) EXPECT_THAT(counts, testing::Each(1)) << name;
    }
  }
}

}  // namespace
}  // namespace lockstep
