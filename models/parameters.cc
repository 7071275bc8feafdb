#include "models/parameters.h"

#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"

namespace lockstep {
namespace {

constexpr int64_t kAlignedElements = 128;  // 256 bytes in the narrowest role.
constexpr int64_t kVocabularyMultiple =
    64;  // Keeps the rows of the logits aligned for tensor cores.

int64_t RoundUp(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

class TableBuilder {
 public:
  // `first_rank` is the table of the first rank of the tensor-parallel group, unless this is that
  // rank.
  TableBuilder(const Position& position, const ParameterTable* first_rank)
      : position_(position), first_rank_(first_rank) {}

  // The units of other stages are built too, so that ids are the same on every rank.
  void BeginUnit(UnitLayout::Kind kind, bool on_this_stage) {
    if (!wanted_) table_.pop_back();
    table_.push_back({kind});
    wanted_ = on_this_stage;
  }

  // Every tensor-parallel rank has all of it.
  void Replicated(std::string name, std::vector<int64_t> shape, double mean, double deviation) {
    Parameter p = {
        .name = std::move(name), .shape = std::move(shape), .mean = mean, .deviation = deviation};
    p.slices = {{p.whole()}};
    Add(std::move(p), position_.tensor.size);
  }

  void Norm(const std::string& name, int64_t width) {
    Replicated(name + ".weight", {width}, 1, 0);
    Replicated(name + ".bias", {width}, 0, 0);
  }

  // An [in, parts * out] layer. A rank computes its share of the outputs of each fused part.
  void ColumnParallel(const std::string& name, int64_t in, int64_t out, int parts,
                      double deviation) {
    const Range share = ShareOf(out, position_.tensor);
    for (Parameter p :
         {Parameter{.name = name + ".weight", .shape = {in, parts * out}, .deviation = deviation},
          Parameter{.name = name + ".bias", .shape = {parts * out}}}) {
      for (int part = 0; part < parts; ++part) {
        p.slices.push_back(
            {{p.whole().rows, {part * out + share.first, share.count}}, part * share.count});
      }
      Add(std::move(p));
    }
  }

  // An [in, out] layer. A rank takes its share of the inputs, and the bias follows their sum.
  void RowParallel(const std::string& name, int64_t in, int64_t out, double deviation) {
    Add(RowShare(name + ".weight", in, out, deviation));
    Replicated(name + ".bias", {out}, 0, 0);
  }

  // The weight of an [out, in] layer, or with no `in` its bias. A rank computes its share of the
  // outputs, and so do `copies` - 1 of its neighbours.
  void ByOutputs(std::string name, int64_t out, std::optional<int64_t> in, double deviation,
                 bool joined, int copies = 1) {
    const Range share =
        ShareOf(out, {position_.tensor.index / copies, position_.tensor.size / copies});
    Parameter p = {.name = std::move(name),
                   .shape = {out},
                   .partial = copies > 1,
                   .slices = {{{{0, 1}, share}}}};
    if (in) {
      p.shape.push_back(*in);
      p.slices = {{{share, {0, *in}}}};
      p.deviation = deviation;
    }
    Add(std::move(p), copies, joined);
  }

  void ByInputs(std::string name, int64_t out, int64_t in, double deviation) {
    Add({.name = std::move(name),
         .shape = {out, in},
         .slices = {{{{0, out}, ShareOf(in, position_.tensor)}}},
         .deviation = deviation});
  }

  void Embedding(std::string name, const v1::ModelConfig& model) {
    Parameter p = VocabularyShare(std::move(name), model);
    p.mirrored = model.tied_head() && position_.pipeline.size > 1;
    Add(std::move(p));
    embedding_ = table_.back().parameters.back();
  }

  void Head(std::string name, const v1::ModelConfig& model) {
    if (!model.tied_head()) return Add(VocabularyShare(std::move(name), model));
    Parameter p = embedding_;
    p.owner = false;
    if (p.mirrored) return Place(std::move(p));
    p.tie = {0, embedding::kTokens};
    table_.back().parameters.push_back(std::move(p));
  }

  ParameterTable Finish() {
    if (!wanted_) table_.pop_back();
    const Axis shards = position_.zero > 0 ? position_.data : Axis();
    for (UnitLayout& unit : table_) {
      unit.size = RoundUp(unit.size, kAlignedElements * shards.size);
      unit.shard = ShareOf(unit.size, shards);
    }
    return std::move(table_);
  }

 private:
  Parameter RowShare(std::string name, int64_t rows, int64_t cols, double deviation) const {
    return {.name = std::move(name),
            .shape = {rows, cols},
            .slices = {{{ShareOf(rows, position_.tensor), {0, cols}}}},
            .deviation = deviation};
  }

  Parameter VocabularyShare(std::string name, const v1::ModelConfig& model) const {
    Parameter p =
        RowShare(std::move(name), model.vocabulary(), model.width(), model.initializer_range());
    p.rows =
        RoundUp(ShareOf(model.vocabulary(), {0, position_.tensor.size}).count, kVocabularyMultiple);
    return p;
  }

  void Add(Parameter p, int copies = 1, bool joined = false) {
    p.id = next_id_++;
    p.copies = copies;
    p.rows = std::max(p.rows, p.slices.front().box.rows.count);
    for (const Slice& slice : p.slices) p.cols += slice.box.cols.count;
    // Without ZeRO, replicas take turns by unit, so that they share the writing of a checkpoint.
    const bool replica_owns =
        position_.zero > 0 ||
        (std::ssize(table_) - 1) % position_.data.size == position_.data.index;
    p.owner = replica_owns && position_.tensor.index % copies == 0;
    Place(std::move(p), joined);
  }

  void Place(Parameter p, bool joined = false) {
    UnitLayout& unit = table_.back();
    const Parameter* before = joined ? &unit.parameters.back() : nullptr;
    p.offset = joined ? before->offset + before->size() : RoundUp(unit.size, kAlignedElements);
    // Room for the largest share, so that all tensor-parallel ranks cut their shards at the same
    // places.
    const int64_t room =
        first_rank_ != nullptr && wanted_
            ? (*first_rank_)[table_.size() - 1].parameters[unit.parameters.size()].size()
            : p.size();
    unit.size = (joined ? unit.size : p.offset) + room;
    unit.parameters.push_back(std::move(p));
  }

  Position position_;
  const ParameterTable* first_rank_;
  ParameterTable table_;
  bool wanted_ = true;  // The last unit.
  int next_id_ = 0;
  Parameter embedding_;
};

void AddGpt2Block(const v1::ModelConfig& model, int layer, TableBuilder& table) {
  const std::string prefix = absl::StrCat("transformer.h.", layer, ".");
  const int64_t width = model.width();
  const double deviation = model.initializer_range();
  // The layers that add to the residual stream start smaller, the more there are.
  const double residual_deviation = deviation / std::sqrt(2.0 * model.layers());
  table.Norm(prefix + "ln_1", width);
  table.ColumnParallel(prefix + "attn.c_attn", width, width, /*parts=*/3, deviation);
  table.RowParallel(prefix + "attn.c_proj", width, width, residual_deviation);
  table.Norm(prefix + "ln_2", width);
  table.ColumnParallel(prefix + "mlp.c_fc", width, model.mlp_width(), /*parts=*/1, deviation);
  table.RowParallel(prefix + "mlp.c_proj", model.mlp_width(), width, residual_deviation);
}

void AddLlamaBlock(const v1::ModelConfig& model, int layer, int ranks, TableBuilder& table) {
  const std::string prefix = absl::StrCat("model.layers.", layer, ".");
  const int64_t width = model.width();
  const int64_t queries = int64_t{model.heads()} * model.head_width();
  const double deviation = model.initializer_range();
  const auto qkv = [&](const char* kind, std::optional<int64_t> in) {
    table.ByOutputs(prefix + "self_attn.q_proj" + kind, queries, in, deviation, /*joined=*/false);
    for (const char* name : {"self_attn.k_proj", "self_attn.v_proj"})
      table.ByOutputs(prefix + name + kind, model.kv_heads() * model.head_width(), in, deviation,
                      /*joined=*/true, KvCopies(model, ranks));
  };
  const auto gate_up = [&](const char* kind, std::optional<int64_t> in) {
    table.ByOutputs(prefix + "mlp.gate_proj" + kind, model.mlp_width(), in, deviation,
                    /*joined=*/false);
    table.ByOutputs(prefix + "mlp.up_proj" + kind, model.mlp_width(), in, deviation,
                    /*joined=*/true);
  };
  table.Replicated(prefix + "input_layernorm.weight", {width}, 1, 0);
  qkv(".weight", width);
  table.ByInputs(prefix + "self_attn.o_proj.weight", width, queries, deviation);
  table.Replicated(prefix + "post_attention_layernorm.weight", {width}, 1, 0);
  gate_up(".weight", width);
  table.ByInputs(prefix + "mlp.down_proj.weight", width, model.mlp_width(), deviation);
  if (model.qkv_bias()) qkv(".bias", std::nullopt);
  if (model.out_bias()) table.Replicated(prefix + "self_attn.o_proj.bias", {width}, 0, 0);
  if (model.mlp_bias()) {
    gate_up(".bias", std::nullopt);
    table.Replicated(prefix + "mlp.down_proj.bias", {width}, 0, 0);
  }
}

}  // namespace

std::vector<Box> Parameter::Chunks() const {
  constexpr int64_t kElements = 1 << 20;
  const Box all = whole();
  const int64_t most = std::max<int64_t>(kElements / all.cols.count, 1);
  std::vector<Box> chunks;
  for (int64_t first = 0; first < all.rows.count; first += most)
    chunks.push_back({{first, std::min(most, all.rows.count - first)}, all.cols});
  return chunks;
}

std::vector<Piece> UnitLayout::PiecesIn(Range elements) const {
  std::vector<Piece> pieces;
  for (const Parameter& parameter : parameters) {
    if (parameter.tie) continue;
    const int64_t width = parameter.cols;
    const Range held = Overlap(elements, {parameter.offset, parameter.size()});
    // The end of a row, whole rows, and the start of a row.
    for (int64_t at = held.first - parameter.offset, left = held.count; left > 0;) {
      const Range cols = {at % width, std::min(left, width - at % width)};
      const Range rows = {at / width, cols.count == width ? left / width : 1};
      for (const auto& [box, local_col] : parameter.slices) {
        const Box part = {Overlap(rows, {0, box.rows.count}),
                          Overlap(cols, {local_col, box.cols.count})};
        if (part.size() == 0) continue;
        pieces.push_back({&parameter,
                          {{box.rows.first + part.rows.first, part.rows.count},
                           {box.cols.first + part.cols.first - local_col, part.cols.count}},
                          parameter.offset + part.rows.first * width + part.cols.first});
      }
      at += rows.count * cols.count;
      left -= rows.count * cols.count;
    }
  }
  return pieces;
}

ParameterTable MakeParameterTable(const v1::ModelConfig& model, const Position& position) {
  const bool llama = model.family() == v1::ModelConfig::FAMILY_LLAMA;
  const Range layers = ShareOf(model.layers(), position.pipeline);
  Position first = position;
  first.tensor.index = 0;
  const ParameterTable first_rank =
      position.tensor.index > 0 ? MakeParameterTable(model, first) : ParameterTable();
  TableBuilder table(position, first_rank.empty() ? nullptr : &first_rank);
  table.BeginUnit(UnitLayout::kEmbedding, position.first_stage());
  table.Embedding(llama ? "model.embed_tokens.weight" : "transformer.wte.weight", model);
  if (!llama)
    table.Replicated("transformer.wpe.weight", {model.positions(), model.width()}, 0,
                     model.initializer_range());
  for (int layer = 0; layer < model.layers(); ++layer) {
    table.BeginUnit(UnitLayout::kBlock, Overlap(layers, {layer, 1}).count > 0);
    llama ? AddLlamaBlock(model, layer, position.tensor.size, table)
          : AddGpt2Block(model, layer, table);
  }
  table.BeginUnit(UnitLayout::kHead, position.last_stage());
  table.Replicated(llama ? "model.norm.weight" : "transformer.ln_f.weight", {model.width()}, 1, 0);
  table.Head("lm_head.weight", model);
  if (!llama) table.Replicated("transformer.ln_f.bias", {model.width()}, 0, 0);
  return table.Finish();
}

bool TensorDegreeFits(const v1::ModelConfig& model, int ranks) {
  return model.heads() % ranks == 0 && ranks <= model.mlp_width() &&
         (model.kv_heads() % ranks == 0 || ranks % model.kv_heads() == 0);
}

std::vector<Parameter> LogicalParameters(const v1::ModelConfig& model) {
  std::vector<Parameter> all;
  for (UnitLayout& unit : MakeParameterTable(model, Position())) {
    for (Parameter& parameter : unit.parameters) {
      if (!parameter.tie) all.push_back(std::move(parameter));
    }
  }
  return all;
}

}  // namespace lockstep
