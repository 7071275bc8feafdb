#include "base/json.h"

#include <stdexcept>

#include "base/error.h"

namespace lockstep {

absl::StatusOr<nlohmann::json> ParseJsonObject(std::string_view text, std::string_view place) {
  using nlohmann::json;
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    return BadInput(place, ": is in UTF-16. Save it as UTF-8.");
  }
  try {
    json value = json::parse(text, [](int depth, json::parse_event_t, json&) {
      if (depth > kMaxJsonDepth) throw std::length_error("too deep");
      return true;
    });
    if (!value.is_object())
      return BadInput(place, ": must be a JSON object. Check that it is the right file.");
    return value;
  } catch (const std::length_error&) {
    return BadInput(place, ": is nested more than ", kMaxJsonDepth,
                    " deep. Check that it is the right file.");
  } catch (const json::exception& error) {
    const std::string_view what = error.what();  // "[json.exception.NAME] line, column and cause"
    return BadInput(place, ": is not valid JSON: ", what.substr(what.find("] ") + 2, 200),
                    ". Mend it, or fetch it again.");
  }
}

}  // namespace lockstep
