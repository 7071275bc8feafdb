#include "checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>

#include "base/error.h"
#include "base/json.h"
#include "base/status_macros.h"

namespace lockstep::safetensors {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kMaxHeaderBytes = 16 << 20;
constexpr char kRemedy[] = ". Download or save it again.";

// Returns the value at `key`, if it is a list of whole numbers from 0 to 2^62.
std::optional<std::vector<int64_t>> Counts(const json& tensor, const char* key) {
  if (!tensor.contains(key) || !tensor[key].is_array()) return std::nullopt;
  std::vector<int64_t> counts;
  for (const json& value : tensor[key]) {
    if (!value.is_number_unsigned() || value.get<uint64_t>() > uint64_t{1} << 62)
      return std::nullopt;
    counts.push_back(value);
  }
  return counts;
}

// The product is taken in double, so that a huge shape cannot wrap around to the right size.
double BytesOf(const Entry& entry) {
  double bytes = FloatBytes(entry.dtype);
  for (const int64_t extent : entry.shape) bytes *= extent;
  return bytes;
}

template <typename Visit>
void WithType(std::string_view dtype, Visit visit) {
  if (dtype == "F16") return visit(_Float16{});
  if (dtype == "BF16") return visit(__bf16{});
  visit(float{});
}

}  // namespace

absl::StatusOr<std::vector<Entry>> ReadHeader(const ObjectReader& file) {
  const std::string path = file.path();
  char prefix[8] = {};
  if (file.size() < std::ssize(prefix))
    return BadInput(path, ": is cut short: it has ", file.size(), " bytes", kRemedy);
  RETURN_IF_ERROR(file.Read(0, prefix));
  if (std::string_view(prefix, sizeof prefix) == "version ") {
    return BadInput(path, ": is a Git LFS pointer, not the weights. Run `git lfs pull`.");
  }
  const auto header_bytes = std::bit_cast<uint64_t>(prefix);
  if (header_bytes > kMaxHeaderBytes) {
    return BadInput(path, ": is not a safetensors file, or its header is over the limit of ",
                    kMaxHeaderBytes, " bytes", kRemedy);
  }
  const int64_t data_start = sizeof prefix + header_bytes;
  if (data_start > file.size()) return BadInput(path, ": is cut short, inside its header", kRemedy);
  std::string text(header_bytes, '\0');
  RETURN_IF_ERROR(file.Read(sizeof prefix, text));
  ASSIGN_OR_RETURN(const json header, ParseJsonObject(text, path + ": header"));

  std::vector<Entry> entries;
  std::vector<std::vector<int64_t>> extents;
  for (const auto& [name, tensor] : header.items()) {
    if (name == "__metadata__") continue;
    const auto shape = Counts(tensor, "shape");
    const auto extent = Counts(tensor, "data_offsets");
    if (!shape || !extent || extent->size() != 2 || extent->front() > extent->back() ||
        !tensor.contains("dtype") || !tensor["dtype"].is_string()) {
      return BadInput(path, ": the header's entry for ", name, " is damaged", kRemedy);
    }
    if (data_start + extent->back() > file.size()) {
      return BadInput(path, ": is cut short: ", name, " ends at byte ", data_start + extent->back(),
                      ", and the file has ", file.size(), kRemedy);
    }
    entries.push_back({name, tensor["dtype"], *shape, data_start + extent->front()});
    if (FloatBytes(entries.back().dtype) > 0 &&
        BytesOf(entries.back()) != extent->back() - extent->front()) {
      return BadInput(path, ": the bytes of ", name, " do not match its shape", kRemedy);
    }
    extents.push_back(*extent);
  }
  std::ranges::sort(extents);
  if (std::ranges::adjacent_find(
          extents, [](const auto& a, const auto& b) { return a[1] > b[0]; }) != extents.end()) {
    return BadInput(path, ": two of its tensors overlap", kRemedy);
  }
  return entries;
}

std::string MakeHeader(std::span<const Entry> entries) {
  json header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t end = 0;
  for (const Entry& entry : entries) {
    const int64_t begin = std::exchange(end, end + static_cast<int64_t>(BytesOf(entry)));
    header[entry.name] = {
        {"dtype", entry.dtype}, {"shape", entry.shape}, {"data_offsets", {begin, end}}};
  }
  std::string text = header.dump();
  text.append(-text.size() % 8, ' ');  // Aligns the data, for readers that map it.
  const auto length = std::bit_cast<std::array<char, 8>>(uint64_t{text.size()});
  return std::string(length.begin(), length.end()) + text;
}

int64_t FloatBytes(std::string_view dtype) {
  if (dtype == "F16" || dtype == "BF16") return 2;
  return dtype == "F32" ? 4 : 0;
}

void Decode(std::string_view dtype, std::string_view bytes, std::span<float> values) {
  WithType(dtype, [&]<typename T>(T stored) {
    for (size_t i = 0; i < values.size(); ++i) {
      std::memcpy(&stored, &bytes[i * sizeof stored], sizeof stored);
      values[i] = static_cast<float>(stored);
    }
  });
}

std::string Encode(std::string_view dtype, std::span<const float> values) {
  std::string bytes(values.size() * FloatBytes(dtype), '\0');
  WithType(dtype, [&]<typename T>(T stored) {
    for (size_t i = 0; i < values.size(); ++i) {
      stored = static_cast<T>(values[i]);
      std::memcpy(&bytes[i * sizeof stored], &stored, sizeof stored);
    }
  });
  return bytes;
}

}  // namespace lockstep::safetensors
