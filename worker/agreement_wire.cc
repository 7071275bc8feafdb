#include "worker/agreement_wire.h"

#include <sstream>

#include "absl/strings/str_cat.h"

namespace lockstep {
namespace {

constexpr char kCpu[] = "cpu";

// An entry that is a line alone leaves the message empty.
void ParseMessage(const std::string& entry, google::protobuf::Message& message) {
  const size_t end = entry.find('\n');
  if (end != std::string::npos) message.ParseFromString(entry.substr(end + 1));
}

}  // namespace

// The line is a GPU's UUID or "cpu", and its memory.
std::string Encode(const v1::DeviceOffer& offer) {
  const bool cpu = offer.cards().empty();
  return absl::StrCat(cpu ? kCpu : offer.cards(0).uuid(), " ",
                      cpu ? offer.cpu_memory_bytes() : offer.cards(0).memory_bytes(), "\n",
                      offer.SerializeAsString());
}

v1::DeviceOffer DecodeOffer(const std::string& entry) {
  v1::DeviceOffer offer;
  ParseMessage(entry, offer);
  if (!offer.cards().empty()) return offer;
  std::string device;
  int64_t memory_bytes = 0;
  std::istringstream(entry) >> device >> memory_bytes;
  if (device == kCpu) {
    offer.set_cpu_memory_bytes(memory_bytes);
    return offer;
  }
  // A worker of the release has opened its one GPU by the time that it makes its offer.
  v1::DeviceOffer::Card& card = *offer.add_cards();
  card.set_uuid(device);
  card.set_memory_bytes(memory_bytes);
  card.set_held(true);
  return offer;
}

// The line is `staged` as 0 or 1, and the micro-batch.
std::string Encode(const v1::DevicePlan& plan) {
  return absl::StrCat(plan.staged() ? 1 : 0, " ", plan.micro(), "\n", plan.SerializeAsString());
}

v1::DevicePlan DecodePlan(const std::string& entry) {
  v1::DevicePlan plan;
  ParseMessage(entry, plan);
  bool staged = false;
  int micro = 0;
  std::istringstream(entry) >> staged >> micro;
  plan.set_staged(staged);
  plan.set_micro(micro);
  return plan;
}

}  // namespace lockstep
