#include "cli/relay/relay.h"

#include <chrono>
#include <cstdio>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/ascii.h"
#include "base/error.h"
#include "base/log.h"
#include "base/mutex.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "google/protobuf/json/json.h"

namespace lockstep {
namespace {

constexpr int kLongestLine = 1 << 20;
constexpr std::chrono::seconds kGoodbyePatience{5};

// Returns nothing at the end of the input. `buffer` has room for the longest line.
absl::StatusOr<std::optional<v1::RelayRequest>> ReadRequest(std::vector<char>& buffer) {
  while (std::fgets(buffer.data(), static_cast<int>(buffer.size()), stdin) != nullptr) {
    const std::string_view line = buffer.data();
    if (line.size() + 1 == buffer.size())
      return BadInput("a request has more than ", kLongestLine, " bytes. Send less.");
    if (absl::StripAsciiWhitespace(line).empty()) continue;
    v1::RelayRequest request;
    const absl::Status parsed = google::protobuf::json::JsonStringToMessage(line, &request);
    if (parsed.ok()) return request;
    // A program that died in the middle of a line has broken no rule.
    if (std::feof(stdin) == 0)
      return BadInput("a request is not one of docs/protocol.md: ", parsed.message());
  }
  return std::nullopt;
}

}  // namespace

void Reply(const v1::RelayReply& reply) {
  static Mutex mutex;
  std::string line;
  CHECK_OK(
      google::protobuf::json::MessageToJsonString(reply, &line,
                                                  {.always_print_fields_with_no_presence = true,
                                                   .preserve_proto_field_names = true,
                                                   .unquote_int64_if_possible = true}));
  line += '\n';
  const MutexLock lock(mutex);
  // If the program has gone, the reading thread finds out.
  if (std::fputs(line.c_str(), stdout) >= 0) std::ignore = std::fflush(stdout);
}

void ReplyWithError(const absl::Status& error) {
  v1::RelayReply reply;
  reply.mutable_error()->set_outcome(ClassOf(error) == ErrorClass::kJob ? v1::OUTCOME_BAD_INPUT
                                                                        : v1::OUTCOME_FAILED);
  reply.mutable_error()->set_message(Printable(error.message()));
  Reply(reply);
}

Relay::Relay(std::unique_ptr<Dialer> dialer, absl::Duration connect_timeout, std::string node)
    : dialer_(std::move(dialer)), connect_timeout_(connect_timeout), node_(std::move(node)) {}

Relay::~Relay() {
  if (link_) link_->Close();
}

absl::Status Relay::Serve() {
  std::vector<char> buffer(kLongestLine + 2);
  while (true) {
    const absl::StatusOr<std::optional<v1::RelayRequest>> request = ReadRequest(buffer);
    if (request.ok() && (!*request || (*request)->has_leave())) {
      SayGoodbye(*request ? std::nullopt : std::optional<std::string>("exited without finishing"));
      return absl::OkStatus();
    }
    if (absl::Status handled = request.ok() ? Handle(**request) : request.status(); !handled.ok()) {
      SayGoodbye("broke the protocol");
      return handled;
    }
  }
}

absl::Status Relay::Handle(const v1::RelayRequest& request) {
  if (program_waits_) return BadInput("a request came before the reply to the last. Wait for it.");
  if (request.has_start() == link_.has_value())
    return BadInput("the first request, and no other, must be a start.");
  if (request.has_start()) {
    Start(request.start());
  } else if (request.has_computing()) {
    link_->SetProgress(request.computing(), v1::PHASE_COMPUTING);
  } else if (request.has_vote()) {
    Submit(request.vote());
  } else {
    return BadInput("a request is empty. Send a start, computing, a vote or leave.");
  }
  return absl::OkStatus();
}

void Relay::Start(const v1::ClientStart& start) {
  link_.emplace(std::move(dialer_), connect_timeout_, leaving_,
                LinkOptions{.node = node_, .client = start});
  program_waits_ = true;
  finish_ = std::async(std::launch::async, &Relay::AwaitFinish, this);
  answer_ = std::async(std::launch::async, [this] {
    const std::optional<v1::Assignment> assignment = link_->AwaitAssignment();
    if (!assignment) return;
    link_->SetProgress(assignment->course().scaler().step() + 1, v1::PHASE_WAITING);
    v1::RelayReply reply;
    *reply.mutable_course() = assignment->course();
    program_waits_ = false;
    Reply(reply);
  });
}

// A vote that gets no decision has met the link's finish, which is then the reply.
void Relay::Submit(v1::Vote vote) {
  vote.set_round(++round_);
  program_waits_ = true;
  answer_ = std::async(std::launch::async, [this, vote = std::move(vote)] {
    absl::StatusOr<v1::Decision> decision = link_->Submit(vote);
    if (!decision.ok()) return;
    link_->SetProgress(decision->step() + 1, v1::PHASE_WAITING);
    v1::RelayReply reply;
    *reply.mutable_decision() = *std::move(decision);
    program_waits_ = false;
    Reply(reply);
  });
}

void Relay::AwaitFinish() {
  v1::RelayReply reply;
  *reply.mutable_error() = link_->AwaitFinish();
  if (program_ended_) return;
  // A program that is stuck in a collective would never read the line.
  if (!program_waits_ && reply.error().outcome() != v1::OUTCOME_DONE) Log(reply.error().message());
  Reply(reply);
}

void Relay::SayGoodbye(const std::optional<std::string>& failure) {
  program_ended_ = true;
  if (!link_ || link_->GenerationIsOver()) return;
  // In this phase the link keeps trying, if the coordinator is just being replaced.
  link_->SetProgress(0, v1::PHASE_UPDATING);
  if (failure) {
    link_->ReportFailure(v1::Failure::KIND_OWN, *failure);
  } else {
    leaving_ = 1;
  }
  finish_.wait_for(kGoodbyePatience);
}

}  // namespace lockstep
