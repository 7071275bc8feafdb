// What answers the calls of operators: `lockstep status`, `explain`, `pause` and the like.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "proto/operator.pb.h"

namespace lockstep {

// The methods are those of the Operator service in proto/coordinator.proto. They are called only on
// the daemon's main thread, from RpcServer::AnswerOperators().
class OperatorHandler {
 public:
  virtual ~OperatorHandler() = default;

  virtual v1::RunStatus GetStatus() = 0;
  virtual absl::StatusOr<v1::Explanation> Explain(int64_t step) = 0;
  virtual absl::StatusOr<v1::RunStatus> Command(const v1::CommandRequest& request) = 0;
};

}  // namespace lockstep
