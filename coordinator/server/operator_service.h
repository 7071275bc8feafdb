// The gRPC server's check of tokens, and its service for operators. Only streams.cc includes it.
#pragma once

#include <functional>
#include <future>
#include <memory>

#include "absl/strings/strip.h"
#include "coordinator/server/streams.h"
#include "grpcpp/grpcpp.h"
#include "proto/coordinator.grpc.pb.h"

namespace lockstep {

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

class OperatorService final : public v1::Operator::Service {
 public:
  using Call = std::function<void(Desk&)>;

  // `post` hands a call to the thread that has the desk, which may also drop it.
  OperatorService(const ServerCredentials& credentials, std::function<void(Call)> post)
      : credentials_(credentials), post_(std::move(post)) {}

  grpc::Status GetStatus(grpc::ServerContext* context, const v1::StatusRequest*,
                         v1::RunStatus* reply) override {
    return Ask(*context, [](Desk& desk) { return desk.GetStatus(); }, *reply);
  }
  grpc::Status Explain(grpc::ServerContext* context, const v1::ExplainRequest* request,
                       v1::Explanation* reply) override {
    return Ask(
        *context, [step = request->step()](Desk& desk) { return desk.Explain(step); }, *reply);
  }
  grpc::Status Command(grpc::ServerContext* context, const v1::CommandRequest* request,
                       v1::RunStatus* reply) override {
    return Ask(
        *context, [kind = request->kind()](Desk& desk) { return desk.Command(kind); }, *reply);
  }

 private:
  template <typename Question, typename Reply>
  grpc::Status Ask(const grpc::ServerContext& context, Question question, Reply& reply) {
    if (grpc::Status allowed =
            Authorize(context, credentials_.operator_token, credentials_.worker_token);
        !allowed.ok())
      return allowed;
    auto task =
        std::make_shared<std::packaged_task<absl::StatusOr<Reply>(Desk&)>>(std::move(question));
    std::future<absl::StatusOr<Reply>> future = task->get_future();
    post_([task = std::move(task)](Desk& desk) { (*task)(desk); });
    if (future.wait_for(std::chrono::seconds(5)) != std::future_status::ready)
      return {grpc::UNAVAILABLE, "it is stuck, perhaps on its disk"};
    try {
      absl::StatusOr<Reply> answer = future.get();
      if (!answer.ok())
        return {absl::IsUnavailable(answer.status())
                    ? grpc::FAILED_PRECONDITION
                    : static_cast<grpc::StatusCode>(answer.status().code()),
                std::string(answer.status().message())};
      reply = *std::move(answer);
      return grpc::Status::OK;
    } catch (const std::future_error&) {
      return {grpc::UNAVAILABLE, "it is shutting down"};
    }
  }

  const ServerCredentials& credentials_;
  const std::function<void(Call)> post_;
};

}  // namespace lockstep
