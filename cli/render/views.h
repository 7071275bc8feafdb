// How steps and statuses are shown, to programs and to people.
#pragma once

#include <string>

#include "nlohmann/json.hpp"
#include "proto/operator.pb.h"

namespace lockstep {

// It writes a number that is not finite as null.
using Json = nlohmann::ordered_json;

Json ToJson(const v1::StepRecord& step);
Json ToJson(const v1::RunStatus& status);

// On one line. A byte that is not UTF-8, as a file's name may have, is replaced.
inline std::string Dump(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// One screen.
std::string ToText(const v1::RunStatus& status);

// With control characters replaced: names come from workers and files, and go to a terminal.
std::string Printable(std::string text);

}  // namespace lockstep
