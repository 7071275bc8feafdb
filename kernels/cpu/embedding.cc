// Token and position embeddings.
#include <cstdint>

#include "base/status_macros.h"
#include "kernels/positions.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/embedding.cc"
#include "hwy/foreach_target.h"  // Must come before simd-inl.h.
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

absl::Status Embedding(const op::Embedding& op, const Team& team) {
  const auto* ids = static_cast<const int32_t*>(op.ids.data());
  const Positions positions(op.documents, op.y.rows(), op.length);
  team.ForEachRow(op.y, [&](int64_t token) HWY_ATTR {
    const Block y = Block(op.y).At(token);
    if (!op.range.Contains(ids[token])) {
      return ForEachVector(op.y.cols(), [=](Lanes at) HWY_ATTR { Store(Splat(0), y, at); });
    }
    const Block word = Block(op.table).At(ids[token] - op.range.first);
    const Block position = Block(op.positions).At(positions.Of(token));
    ForEachVector(op.y.cols(), [=](Lanes at) HWY_ATTR {
      Store(position ? hn::Add(Load(word, at), Load(position, at)) : Load(word, at), y, at);
    });
  });
  return absl::OkStatus();
}

// Each task has a strip of columns to itself, so no two tasks add to one element.
absl::Status EmbeddingBackward(const op::EmbeddingBackward& op, const Team& team) {
  const auto* ids = static_cast<const int32_t*>(op.ids.data());
  const auto* order = static_cast<const int32_t*>(op.order.data());
  const int64_t tokens = op.d_y.rows();
  const Positions positions(op.documents, tokens, op.length);
  if (op.d_table && op.table_write == op::Write::kSet)
    RETURN_IF_ERROR(Run(op::Fill{op.d_table, 0}, team));
  team.ForEachRange(op.d_y.cols(), kStripWidth, [&](int64_t col, int64_t cols) HWY_ATTR {
    const Block d_y = Block(op.d_y).At(0, col);
    for (int64_t first = 0, end = 0; op.d_table && first < tokens; first = end) {
      const int32_t id = ids[order[first]];
      while (end < tokens && ids[order[end]] == id) ++end;
      if (!op.range.Contains(id)) continue;
      AddColumnSums(
          end - first, cols, Block(op.d_table).At(id - op.range.first, col), op::Write::kAdd,
          [=](int64_t i, Lanes at) HWY_ATTR { return Load(d_y.At(order[first + i]), at); });
    }
    for (int64_t position = 0; op.d_positions && position < op.length; ++position) {
      AddColumnSums(positions.documents(), cols, Block(op.d_positions).At(position, col),
                    op.positions_write, [&](int64_t document, Lanes at) HWY_ATTR {
                      if (position >= positions.Length(document)) return Splat(0);
                      return Load(d_y.At(positions.Start(document) + position), at);
                    });
    }
  });
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

LOCKSTEP_DISPATCH_OP(Embedding)
LOCKSTEP_DISPATCH_OP(EmbeddingBackward)

}  // namespace lockstep::cpu
#endif
