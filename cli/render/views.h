// A run's steps and status, as JSON for programs and as text for people.
#pragma once

#include <string>

#include "nlohmann/json.hpp"
#include "proto/operator.pb.h"

namespace lockstep {

// This type keeps keys in the order of insertion, and writes a number that is not finite as null.
using Json = nlohmann::ordered_json;

// docs/commands.md lists the fields of these objects. They are released, so none may go or change.
Json ToJson(const v1::StepRecord& step);
Json ToJson(const google::protobuf::RepeatedPtrField<v1::SourceValidation>& sources);
Json ToJson(const v1::RunStatus& status);

// Writes `value` on one line. A file's name may hold bytes that are not UTF-8, and they are
// replaced.
inline std::string ToJsonLine(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// Returns text such as "suspicious, diagnosis data", or nothing for an ordinary step.
std::string DescribeMarks(const v1::StepRecord& step);

// Returns what `lockstep status` prints. It fits one screen, however many ranks there are.
std::string ToText(const v1::RunStatus& status);

}  // namespace lockstep
