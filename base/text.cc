#include "base/text.h"

#include <cstdint>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "utf8_validity.h"

namespace lockstep {
namespace {

// Returns how many bytes the control character at the start of valid UTF-8 has, or 0 if there is
// none. Those from U+0080 to U+009F have two.
size_t ControlBytes(std::string_view text) {
  if (absl::ascii_iscntrl(text[0])) return 1;
  return text[0] == '\xC2' && static_cast<uint8_t>(text[1]) < 0xA0 ? 2 : 0;
}

}  // namespace

bool IsUtf8(std::string_view text) { return utf8_range::IsStructurallyValid(text); }

std::string Printable(std::string_view text) {
  std::string shown;
  size_t valid = 0;  // So many bytes at the start of `text` are known to be UTF-8.
  while (!text.empty()) {
    if (valid == 0) valid = utf8_range::SpanStructurallyValid(text);
    const size_t escaped = valid == 0 ? 1 : ControlBytes(text);
    for (const uint8_t byte : text.substr(0, escaped))
      absl::StrAppendFormat(&shown, "\\x%02x", byte);
    if (escaped == 0) shown += text[0];
    const size_t taken = std::max<size_t>(escaped, 1);
    text.remove_prefix(taken);
    if (valid > 0) valid -= taken;
  }
  return shown;
}

}  // namespace lockstep
