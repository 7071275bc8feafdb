#include "job/job_keys.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "google/protobuf/text_format.h"
#include "job/job_spec.h"

namespace lockstep {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// Shows a value much as the job file has it. `index` is -1 for a field that is not a list.
std::string ValueOf(const Message& message, const FieldDescriptor& field, int index) {
  if (field.message_type() == v1::BatchRange::descriptor()) {
    const auto& range = static_cast<const v1::BatchRange&>(
        message.GetReflection()->GetRepeatedMessage(message, &field, index));
    return absl::StrCat("[", range.first(), ", ", range.last(), "]");
  }
  if (field.message_type() == google::protobuf::Duration::descriptor()) {
    if (!message.GetReflection()->HasField(message, &field)) return "null";
    return absl::FormatDuration(ToDuration(static_cast<const google::protobuf::Duration&>(
        message.GetReflection()->GetMessage(message, &field))));
  }
  google::protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  printer.SetUseUtf8StringEscaping(true);
  std::string text;
  printer.PrintFieldValueToString(message, &field, index, &text);
  if (field.enum_type() != nullptr) return absl::AsciiStrToLower(text.substr(text.rfind('_') + 1));
  return field.message_type() != nullptr ? absl::StrCat("{", absl::StripAsciiWhitespace(text), "}")
                                         : text;
}

std::string ValueOf(const Message& message, const FieldDescriptor& field) {
  if (!field.is_repeated()) return ValueOf(message, field, -1);
  std::vector<std::string> items(message.GetReflection()->FieldSize(message, &field));
  for (int i = 0; i < std::ssize(items); ++i) items[i] = ValueOf(message, field, i);
  return absl::StrCat("[", absl::StrJoin(items, ", "), "]");
}

void Compare(const Message& before, const Message& now, const std::string& prefix,
             std::vector<Change>& changes) {
  for (int i = 0; i < now.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor& field = *now.GetDescriptor()->field(i);
    const std::string key = absl::StrCat(prefix, field.name());
    if (!field.is_repeated() && field.message_type() != nullptr &&
        field.message_type() != google::protobuf::Duration::descriptor()) {
      Compare(before.GetReflection()->GetMessage(before, &field),
              now.GetReflection()->GetMessage(now, &field), key + ".", changes);
    } else if (Change change = {key, ValueOf(before, field), ValueOf(now, field)};
               change.before != change.now) {
      changes.push_back(std::move(change));
    }
  }
}

// A list may have any number of paths. It is cut between two of them.
std::string Shortened(const std::string& value) {
  constexpr size_t kEnoughShown = 1000;
  const size_t cut = value.find(", ", kEnoughShown);
  return cut == std::string::npos ? value : value.substr(0, cut) + ", ...]";
}

}  // namespace

bool Change::IsAmong(std::span<const std::string_view> prefixes) const {
  return std::ranges::any_of(prefixes, [&](std::string_view one) { return key.starts_with(one); });
}

std::string Change::Describe() const {
  return absl::StrCat(key, " changed from ", Shortened(before), " to ", Shortened(now));
}

std::vector<Change> ChangedKeys(v1::JobSpec before, v1::JobSpec now) {
  for (v1::JobSpec* spec : {&before, &now}) {
    spec->set_deterministic(IsDeterministic(*spec));
    AddMissingGuard(*spec);
  }
  std::vector<Change> changes;
  Compare(before, now, "", changes);
  return changes;
}

std::vector<Change> ChangedKeys(v1::ModelConfig before, v1::ModelConfig now) {
  before.clear_config_json();
  now.clear_config_json();
  std::vector<Change> changes;
  Compare(before, now, "the model's ", changes);
  return changes;
}

std::string ValueOfKey(const v1::JobSpec& spec, std::string_view key) {
  const std::pair<std::string, std::string> names = absl::StrSplit(key, absl::MaxSplits('.', 1));
  const FieldDescriptor* outer = v1::JobSpec::descriptor()->FindFieldByName(names.first);
  if (outer == nullptr) return "";
  if (names.second.empty()) return ValueOf(spec, *outer);
  if (outer->is_repeated() || outer->message_type() == nullptr) return "";
  const FieldDescriptor* inner = outer->message_type()->FindFieldByName(names.second);
  return inner == nullptr ? "" : ValueOf(spec.GetReflection()->GetMessage(spec, outer), *inner);
}

}  // namespace lockstep
