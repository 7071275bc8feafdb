// The gRPC service for operators, and the check of tokens that both services use.
#pragma once

#include <functional>
#include <future>
#include <memory>

#include "absl/strings/strip.h"
#include "base/error.h"
#include "coordinator/server/operator_handler.h"
#include "grpcpp/grpcpp.h"
#include "proto/coordinator.grpc.pb.h"
#include "rpc/live_credentials.h"

namespace lockstep {

// Admits a call that carries `token`, or any call if that is empty. `other_token` is the other
// service's, which gets an error of its own because mixing the two up is a common mistake.
inline grpc::Status Authorize(const grpc::ServerContextBase& context, const std::string& token,
                              const std::string& other_token) {
  if (token.empty()) return grpc::Status::OK;
  const auto found = context.client_metadata().find("authorization");
  if (found == context.client_metadata().end()) return {grpc::UNAUTHENTICATED, "it has no token"};
  const std::string_view given =
      absl::StripPrefix({found->second.data(), found->second.size()}, "Bearer ");
  if (SameSecret(given, token)) return grpc::Status::OK;
  if (SameSecret(given, other_token))
    return {grpc::PERMISSION_DENIED, "workers and operators each have a token of their own"};
  return {grpc::UNAUTHENTICATED, "its token is wrong"};
}

// Returns the codes that proto/coordinator.proto promises. A passing error is not UNAVAILABLE,
// which tells a client that the coordinator itself did not answer.
inline grpc::Status ToOperatorStatus(const absl::Status& error) {
  const ErrorClass error_class = ClassOf(error);
  const grpc::StatusCode code = error_class == ErrorClass::kJob       ? grpc::INVALID_ARGUMENT
                                : error_class == ErrorClass::kPassing ? grpc::FAILED_PRECONDITION
                                                                      : grpc::UNKNOWN;
  return {code, std::string(error.message())};
}

// Each call arrives on a thread of gRPC, and waits there for the daemon's main thread to answer it.
class OperatorService final : public v1::Operator::Service {
 public:
  using Call = std::function<void(OperatorHandler&)>;

  // `post` queues a call for the main thread, or drops it during shutdown. `credentials` must
  // outlive the service.
  OperatorService(const LiveCredentials& credentials, std::function<void(Call)> post)
      : credentials_(credentials), post_(std::move(post)) {}

  grpc::Status GetStatus(grpc::ServerContext* context, const v1::StatusRequest*,
                         v1::RunStatus* reply) override {
    return Ask(*context, [](OperatorHandler& handler) { return handler.GetStatus(); }, *reply);
  }
  grpc::Status Explain(grpc::ServerContext* context, const v1::ExplainRequest* request,
                       v1::Explanation* reply) override {
    return Ask(
        *context,
        [step = request->step()](OperatorHandler& handler) { return handler.Explain(step); },
        *reply);
  }
  grpc::Status Command(grpc::ServerContext* context, const v1::CommandRequest* request,
                       v1::RunStatus* reply) override {
    return Ask(
        *context,
        [request = *request](OperatorHandler& handler) { return handler.Command(request); },
        *reply);
  }

 private:
  template <typename Question, typename Reply>
  grpc::Status Ask(const grpc::ServerContext& context, Question question, Reply& reply) {
    const std::shared_ptr<const ServerCredentials> tokens = credentials_.Current();
    if (grpc::Status allowed = Authorize(context, tokens->operator_token, tokens->worker_token);
        !allowed.ok())
      return allowed;
    auto task = std::make_shared<std::packaged_task<absl::StatusOr<Reply>(OperatorHandler&)>>(
        std::move(question));
    std::future<absl::StatusOr<Reply>> future = task->get_future();
    post_([task = std::move(task)](OperatorHandler& handler) { (*task)(handler); });
    if (future.wait_for(std::chrono::seconds(5)) != std::future_status::ready)
      return {grpc::UNAVAILABLE, "it is stuck, perhaps on its disk"};
    try {
      absl::StatusOr<Reply> answer = future.get();
      if (!answer.ok()) return ToOperatorStatus(answer.status());
      reply = *std::move(answer);
      return grpc::Status::OK;
    } catch (const std::future_error&) {
      return {grpc::UNAVAILABLE, "it is shutting down"};
    }
  }

  const LiveCredentials& credentials_;
  const std::function<void(Call)> post_;
};

}  // namespace lockstep
