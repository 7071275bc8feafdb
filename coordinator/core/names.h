// The names of enum values and hosts as users see them, in messages, JSON and metric labels.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "proto/operator.pb.h"

namespace lockstep {

// Returns the host's name, and the node's if that is another, as in "pod-3, node gpu-7".
inline std::string DescribePlace(std::string_view host, std::string_view node) {
  if (node.empty() || node == host) return Printable(host);
  return absl::StrCat(Printable(host), ", node ", Printable(node));
}

inline std::string WithoutPrefix(std::string_view name, std::string_view prefix) {
  return absl::AsciiStrToLower(name.substr(std::min(prefix.size(), name.size())));
}

// Each returns the value's name in lower case and without its prefix, such as "gradient_overflow".
inline std::string NameOf(v1::SkipReason reason) {
  return WithoutPrefix(v1::SkipReason_Name(reason), "SKIP_REASON_");
}
inline std::string NameOf(v1::Diagnosis diagnosis) {
  return WithoutPrefix(v1::Diagnosis_Name(diagnosis), "DIAGNOSIS_");
}
inline std::string NameOf(v1::Phase phase) {
  return WithoutPrefix(v1::Phase_Name(phase), "PHASE_");
}
inline std::string NameOf(v1::State state) {
  return WithoutPrefix(v1::State_Name(state), "STATE_");
}
inline std::string NameOf(v1::Cause cause) {
  return WithoutPrefix(v1::Cause_Name(cause), "CAUSE_");
}
inline std::string NameOf(v1::Source source) {
  return WithoutPrefix(v1::Source_Name(source), "SOURCE_");
}
inline std::string NameOf(v1::TimeUse use) {
  return WithoutPrefix(v1::TimeUse_Name(use), "TIME_USE_");
}
inline std::string NameOf(v1::Event::Kind kind) {
  return WithoutPrefix(v1::Event::Kind_Name(kind), "KIND_");
}
inline std::string NameOf(v1::CommandRequest::Kind kind) {
  return WithoutPrefix(v1::CommandRequest::Kind_Name(kind), "KIND_");
}

}  // namespace lockstep
