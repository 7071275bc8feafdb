#include "models/parameter.h"

#include <algorithm>

namespace lockstep {

std::vector<Box> Parameter::Chunks() const {
  constexpr int64_t kElements = 1 << 20;
  const Box all = whole();
  const int64_t most = std::max<int64_t>(kElements / all.cols.count, 1);
  std::vector<Box> chunks;
  for (int64_t first = 0; first < all.rows.count; first += most)
    chunks.push_back({{first, std::min(most, all.rows.count - first)}, all.cols});
  return chunks;
}

}  // namespace lockstep
