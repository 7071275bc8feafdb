// Finds out whether a message has to be stored again, by comparing it with its last stored value.
// No code that changes state has to remember to ask for a write.
#pragma once

#include <optional>
#include <string>

#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "google/protobuf/message_lite.h"

namespace lockstep {

class ChangeDetector {
 public:
  // With no stored value, the first message counts as changed.
  ChangeDetector() = default;
  explicit ChangeDetector(const google::protobuf::MessageLite& stored) : last_(BytesOf(stored)) {}

  // Returns whether `message` differs from the previous one, and remembers it.
  bool Changed(const google::protobuf::MessageLite& message) {
    std::string bytes = BytesOf(message);
    if (bytes == last_) return false;
    last_ = std::move(bytes);
    return true;
  }

 private:
  // Bytes are compared, not fields, so that a NaN loss equals itself. The deterministic form sorts
  // the entries of maps.
  static std::string BytesOf(const google::protobuf::MessageLite& message) {
    std::string bytes(message.ByteSizeLong(), '\0');
    google::protobuf::io::ArrayOutputStream array(bytes.data(), static_cast<int>(bytes.size()));
    {
      google::protobuf::io::CodedOutputStream stream(&array);
      stream.SetSerializationDeterministic(true);
      message.SerializeWithCachedSizes(&stream);
    }
    return bytes;
  }

  std::optional<std::string> last_;
};

}  // namespace lockstep
