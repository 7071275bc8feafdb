#include "models/layers/layer_builder.h"

#include <algorithm>
#include <utility>

namespace lockstep {

LayerBuilder::LayerBuilder(const Architecture& model, const ParameterTable& table,
                           const StageSetup& setup)
    : model_(model), setup_(setup) {
  for (int unit = 0; unit < std::ssize(table); ++unit) {
    for (const bool frozen : {false, true}) {
      for (const Parameter& p : (frozen ? table[unit].frozen : table[unit].trained).parameters) {
        const ParameterHandle handle = {unit, frozen, p.offset, p.rows, p.cols};
        CHECK(parameters_.emplace(p.name, handle).second) << "two layers declare " << p.name;
      }
    }
  }
}

// Joined matrices lie one below the other, and joined vectors end to end.
ParameterHandle LayerBuilder::Bind(const Parameters& parameters) const {
  if (parameters.empty()) return {};
  const auto first = parameters_.find(parameters.front().name);
  CHECK(first != parameters_.end()) << parameters.front().name << " is in no unit's list";
  ParameterHandle handle = first->second;
  for (const Parameter& joined : std::span(parameters).subspan(1)) {
    if (joined.shape.size() == 2) {
      handle.rows += joined.rows;
    } else {
      handle.cols += joined.cols;
    }
  }
  return handle;
}

TensorHandle LayerBuilder::Save(TensorShape shape) {
  std::vector<int64_t>& saved = needs_.saved_bytes.back();
  saved.push_back(shape.bytes());
  needs_.widest = std::max(needs_.widest, shape.cols);
  return {TensorHandle::kSaved, static_cast<int>(saved.size()) - 1, shape};
}

TensorHandle LayerBuilder::Scratch(std::string_view name, TensorShape shape) {
  const int index = scratch_indexes_.emplace(name, scratch_indexes_.size()).first->second;
  needs_.scratch_bytes.resize(scratch_indexes_.size());
  needs_.scratch_bytes[index] = std::max(needs_.scratch_bytes[index], shape.bytes());
  needs_.widest = std::max(needs_.widest, shape.cols);
  return {TensorHandle::kScratch, index, shape};
}

TensorHandle LayerBuilder::Constant(const std::string& name, int64_t rows, int64_t cols,
                                    std::function<void(std::span<float>)> fill) {
  const TensorShape shape = {DType::kF32, rows, cols};
  const auto [entry, is_new] = constant_indexes_.emplace(name, constant_indexes_.size());
  if (is_new) needs_.constants.push_back({shape, std::move(fill)});
  return {TensorHandle::kConstant, entry->second, shape};
}

}  // namespace lockstep
