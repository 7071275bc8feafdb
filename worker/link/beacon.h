// Tests whether workers can reach each other, apart from any collective.
#pragma once

#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "proto/control.pb.h"
#include "storage/file.h"

namespace lockstep {

// Accepts TCP connections, and sends each caller its own bytes back.
class Beacon {
 public:
  // Takes a free port of `address`, which is a name or a number.
  static absl::StatusOr<std::unique_ptr<Beacon>> Listen(const std::string& address);
  ~Beacon();

  const v1::Beacon& place() const { return place_; }

 private:
  Beacon(Descriptor socket, v1::Beacon place);

  const Descriptor socket_;
  const v1::Beacon place_;
  std::jthread echo_;
};

// Exchanges full-sized packets with each beacon of the survey, and returns within its timeout.
v1::SurveyResult TakeSurvey(const v1::Survey& survey);

}  // namespace lockstep
