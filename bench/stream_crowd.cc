// Many simulated workers, each with a connection and a gRPC stream of its own, and the bare echo
// server that is the coordinator's peer. A crowd prints each round's seconds as a JSON list.
#include <deque>
#include <iostream>

#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/net.h"
#include "base/status_macros.h"
#include "bench/sample_vote.h"
#include "bench/stopwatch.h"
#include "grpcpp/generic/async_generic_service.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/impl/proto_utils.h"
#include "rpc/dial.h"

namespace lockstep {
namespace {

grpc::ByteBuffer BytesOf(const v1::WorkerMessage& message) {
  const grpc::Slice slice(message.SerializeAsString());
  return {&slice, 1};
}

// All streams take each turn together.
class Crowd {
 public:
  Crowd(const HostPort& server, int size) : callers_(size) {
    for (Caller& caller : callers_) {
      caller.stream = grpc::GenericStub(Dial(server, {}))
                          .PrepareCall(&caller.context, "/lockstep.v1.Coordinator/Work", &queue_);
      caller.stream->StartCall(this);
      Complete(1);
    }
  }

  void Join() {
    v1::WorkerMessage message;
    for (Caller& caller : callers_) {
      message.mutable_join()->set_incarnation(message.join().incarnation() + 1);
      caller.stream->Write(BytesOf(message), this);
    }
    Complete(callers_.size());
  }

  // Sends `message` on every stream, if there is one, and then has one answer from each.
  void Turn(const v1::WorkerMessage* message) {
    const grpc::ByteBuffer bytes = message != nullptr ? BytesOf(*message) : grpc::ByteBuffer();
    for (Caller& caller : callers_) {
      caller.stream->Read(&caller.answer, this);
      if (message != nullptr) caller.stream->Write(bytes, this);
    }
    Complete(callers_.size() * (message != nullptr ? 2 : 1));
  }

  v1::CoordinatorMessage LastAnswer() {
    v1::CoordinatorMessage message;
    CHECK(grpc::SerializationTraits<v1::CoordinatorMessage>::Deserialize(&callers_.back().answer,
                                                                         &message)
              .ok());
    return message;
  }

 private:
  struct Caller {
    grpc::ClientContext context;
    std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
    grpc::ByteBuffer answer;
  };

  void Complete(size_t operations) {
    void* tag = nullptr;
    for (bool ok = false; operations > 0; --operations)
      QCHECK(queue_.Next(&tag, &ok) && ok) << "a stream broke";
  }

  grpc::CompletionQueue queue_;
  std::deque<Caller> callers_;
};

std::vector<double> TimeRounds(Crowd& crowd, int rounds, bool coordinator) {
  v1::WorkerMessage message;
  v1::StepOrder order;
  if (coordinator) {
    crowd.Join();
    for (v1::CoordinatorMessage heard; !heard.has_assignment();
         message.set_generation(heard.generation())) {
      crowd.Turn(nullptr);
      heard = crowd.LastAnswer();
    }
    message.mutable_ready();
    crowd.Turn(&message);
    order = crowd.LastAnswer().order().next();
  }
  std::vector<double> seconds;
  while (std::ssize(seconds) < rounds) {
    *message.mutable_vote() = SampleVote(order);
    Stopwatch watch;
    crowd.Turn(&message);
    seconds.push_back(watch.Lap());
    if (!coordinator) continue;
    const v1::Decision decision = crowd.LastAnswer().decision();
    QCHECK(decision.apply() && decision.step() == order.step());
    order = decision.next();
  }
  return seconds;
}

// One thread and a completion queue, and no message is parsed: the least that gRPC can do. It
// prints its port, and serves until it is killed.
[[noreturn]] void Echo() {
  struct Call {
    grpc::GenericServerContext context;
    grpc::GenericServerAsyncReaderWriter stream{&context};
    grpc::ByteBuffer bytes;
    bool reading = false;
  };
  grpc::AsyncGenericService service;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.RegisterAsyncGenericService(&service);
  const std::unique_ptr<grpc::ServerCompletionQueue> queue = builder.AddCompletionQueue();
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  std::cout << port << "\n" << std::flush;

  std::deque<Call> calls;
  const auto expect_a_call = [&] {
    Call& call = calls.emplace_back();
    service.RequestCall(&call.context, &call.stream, queue.get(), queue.get(), &call);
  };
  for (expect_a_call();;) {
    void* tag = nullptr;
    bool ok = false;
    if (!queue->Next(&tag, &ok) || !ok) continue;
    Call& call = *static_cast<Call*>(tag);
    if (&call == &calls.back()) expect_a_call();
    call.reading = !call.reading;
    call.reading ? call.stream.Read(&call.bytes, &call) : call.stream.Write(call.bytes, &call);
  }
}

absl::StatusOr<int> Main(std::span<char*> words) {
  if (words.size() == 2 && std::string_view(words[1]) == "serve") Echo();
  std::string server_kind, address, stream_count, round_count;
  CommandLine line("stream-crowd",
                   "Times rounds on many streams. `stream-crowd serve` is the echo.", words);
  line.AddArgument("coordinator|echo", &server_kind);
  line.AddArgument("HOST:PORT", &address);
  line.AddArgument("STREAMS", &stream_count);
  line.AddArgument("ROUNDS", &round_count);
  RETURN_IF_ERROR(line.Parse());
  ASSIGN_OR_RETURN(const HostPort server, HostPort::Parse("HOST:PORT", address));
  ASSIGN_OR_RETURN(const int streams, CountIn(stream_count));
  ASSIGN_OR_RETURN(const int rounds, CountIn(round_count));
  Crowd crowd(server, std::max(streams, 1));
  std::cout << JsonList(TimeRounds(crowd, rounds, server_kind == "coordinator")) << "\n";
  ExitWithoutTeardown(kExitDone);  // The streams are left open, as a killed worker's are.
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::Conclude(lockstep::Main(std::span(argv, argc)));
}
