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

// One screen.
std::string ToText(const v1::RunStatus& status);

// With control characters replaced: names come from workers and files, and go to a terminal.
std::string Printable(std::string text);

}  // namespace lockstep
