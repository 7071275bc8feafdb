// Frozen parameters, and blocks that differ from each other, in every kind of layout.
#include "storage/faulty_file_system.h"
#include "tests/local_job.h"

namespace lockstep {
namespace {

using testing::FloatNear;
using testing::Pointwise;

struct Model {
  const char* config;
  std::vector<std::string> frozen;
};

// Between them these freeze a tied embedding, a whole block, a weight without its bias, a bias
// without its weight, and a layer norm's shift without its gain.
Model PartlyFrozen(int index) {
  if (index == 0)
    return {kOddGpt2, {"*.wpe.*", "*.h.1.*", "*.h.0.mlp.c_fc.weight", "*.h.2.*.bias"}};
  return {kOddLlama, {"*embed_tokens*", "*.0.self_attn.?_proj.weight", "*.1.*", "*.2.mlp.*.bias"}};
}

// The parameters are the index of PartlyFrozen, and the layout.
class ParameterGroups : public testing::TestWithParam<std::tuple<int, std::string>> {
 protected:
  static Model model() { return PartlyFrozen(std::get<0>(GetParam())); }
  static std::string layout() { return std::get<1>(GetParam()); }

  // Clipping is off, since the norm would count different tensors. A large eps keeps Adam from
  // magnifying the rounding of gradients that are close to 0.
  static LocalJob Start(const std::string& precision, const std::string& layout,
                        const LocalJob::Edit& edit) {
    return {model().config,
            {"precision=" + precision, "parallel=" + layout, "optimizer.clip_norm=0",
             "optimizer.eps=1e-3"},
            edit};
  }

  static void Freeze(Architecture& architecture) { architecture.frozen = model().frozen; }

  static void ExpectClose(const LocalJob::Tensors& actual, const LocalJob::Tensors& expected) {
    ASSERT_EQ(actual.size(), expected.size());
    for (const auto& [name, values] : expected)
      EXPECT_THAT(actual.at(name), Pointwise(FloatNear(1e-5F), values)) << name;
  }
};

TEST_P(ParameterGroups, FreezingSomeParametersChangesNoBitOfTheOthersFirstUpdate) {
  LocalJob all = Start("bf16", layout(), nullptr);
  LocalJob some = Start("bf16", layout(), Freeze);
  const LocalJob::Tensors initial = all.Gather(Role::kWeights);
  all.Train(1);
  some.Train(1);

  const LocalJob::Tensors expected = all.Gather(Role::kMaster);
  const LocalJob::Tensors trained = some.Gather(Role::kMaster);
  const LocalJob::Tensors frozen = some.Gather(Role::kFrozenWeights);
  EXPECT_GT(trained.size(), 10U);
  EXPECT_GT(frozen.size(), 10U);
  EXPECT_EQ(trained.size() + frozen.size(), expected.size());
  for (const auto& [name, values] : trained) EXPECT_TRUE(values == expected.at(name)) << name;
  for (const auto& [name, values] : frozen) EXPECT_TRUE(values == initial.at(name)) << name;
}

TEST_P(ParameterGroups, APartlyFrozenModelTrainsAsOnOneRank) {
  LocalJob one = Start("fp32", "{}", Freeze);
  LocalJob many = Start("fp32", layout(), Freeze);
  one.Train(4);
  many.Train(4);
  ExpectClose(many.Gather(Role::kMaster), one.Gather(Role::kMaster));
  EXPECT_NEAR(many.last().grad_norm(), one.last().grad_norm(), 1e-4 * one.last().grad_norm());
}

TEST_P(ParameterGroups, APartlyFrozenModelKeepsItsBitsThroughACheckpoint) {
  FaultyFileSystem files;
  LocalJob first = Start("fp16", layout(), Freeze);
  first.Train(2);
  first.Save(files.storage(), "/checkpoint");

  // A worker that loads a checkpoint starts from memory with anything in it.
  LocalJob second = Start("fp16", layout(), Freeze);
  for (int rank = 0; rank < second.ranks(); ++rank) {
    const ModelState& state = second.trainer(rank).state();
    for (int unit = 0; unit < state.units(); ++unit)
      std::ranges::fill(HostValues<char>(state.Kept(Role::kFrozenWeights, unit)), 0x55);
  }
  second.Load(files.storage(), "/checkpoint", first);
  first.Train(2);
  second.Train(2);
  for (int rank = 0; rank < first.ranks(); ++rank)
    EXPECT_TRUE(first.StateOf(rank) == second.StateOf(rank)) << rank;
}

TEST_P(ParameterGroups, BlocksOfDifferentSizesTrainAsOnOneRank) {
  const auto vary = [](Architecture& architecture) {
    architecture.blocks[1].mlp.width = 5;
    architecture.blocks[1].mlp_norm.kind = NormConfig::kRmsNorm;
    architecture.blocks[1].attention.qkv.bias = false;
    architecture.blocks[2].mlp.width = 71;
  };
  LocalJob one = Start("fp32", "{}", vary);
  LocalJob many = Start("fp32", layout(), vary);
  one.Train(4);
  many.Train(4);
  ExpectClose(many.Gather(Role::kMaster), one.Gather(Role::kMaster));
}

INSTANTIATE_TEST_SUITE_P(
    Layouts, ParameterGroups,
    testing::Combine(testing::Values(0, 1),
                     testing::Values("{tensor: 2}", "{data: 3, zero: 2}",
                                     "{pipeline: 2, data: 2, zero: 1}",
                                     "{tensor: 2, data: 2, zero: 3, recompute: true}")));

}  // namespace
}  // namespace lockstep
