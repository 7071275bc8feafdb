// One rank that agrees on verdicts and computes nothing: through the coordinator, by the worker's
// own link, or with two of Gloo's all-reduces. It prints each round's seconds as a JSON list.
#include <sched.h>

#include <future>
#include <iostream>

#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/net.h"
#include "base/signals.h"
#include "base/status_macros.h"
#include "bench/sample_vote.h"
#include "bench/stopwatch.h"
#include "gloo/allreduce.h"
#include "gloo/math.h"
#include "gloo/rendezvous/context.h"
#include "gloo/rendezvous/file_store.h"
#include "gloo/transport/tcp/device.h"
#include "worker/link/coordinator_link.h"
#include "worker/link/grpc_channel.h"

namespace lockstep {
namespace {

absl::StatusOr<std::vector<double>> Vote(const std::string& address, int rounds) {
  ASSIGN_OR_RETURN(const HostPort coordinator, HostPort::Parse("WHERE", address));
  const std::atomic<int> no_signal = 0;
  CoordinatorLink link(NewGrpcDialer(coordinator, {}), absl::Seconds(30), no_signal);
  if (!link.AwaitAssignment()) return absl::UnavailableError(link.AwaitFinish().message());
  link.ReportReady(0, "nothing");
  ASSIGN_OR_RETURN(const v1::Order first, link.AwaitOrder());
  v1::StepOrder order = first.next();
  std::vector<double> seconds;
  for (Stopwatch watch; std::ssize(seconds) < rounds; seconds.push_back(watch.Lap())) {
    ASSIGN_OR_RETURN(const v1::Decision decision, link.Submit(SampleVote(order)));
    if (!decision.apply()) return absl::InternalError("a clean step was not applied");
    order = decision.next();
  }
  return seconds;
}

// What trainers without a coordinator do: one all-reduce of the overflow flag, and one of the norm.
std::vector<double> AllReduce(const std::string& folder, Axis rank, int rounds, bool ring) {
  // Without this policy, Gloo's socket thread makes a tiny all-reduce take milliseconds.
  auto transport = std::async(std::launch::async, [] {
                     const sched_param no_priority = {};
                     sched_setscheduler(0, SCHED_BATCH, &no_priority);
                     return gloo::transport::tcp::CreateDevice("127.0.0.1");
                   }).get();
  gloo::rendezvous::FileStore store(folder);
  const auto context = std::make_shared<gloo::rendezvous::Context>(rank.index, rank.size);
  context->connectFullMesh(store, transport);

  using Reduction = void (*)(void*, const void*, const void*, size_t);
  const auto reduce = [&](float value, Reduction reduction) {
    using Algorithm = gloo::AllreduceOptions::Algorithm;
    gloo::AllreduceOptions options(context);
    options.setAlgorithm(ring ? Algorithm::RING : Algorithm::BCUBE);
    options.setOutput(&value, 1);
    options.setReduceFunction(reduction);
    gloo::allreduce(options);
    return value;
  };
  std::vector<double> seconds;
  for (Stopwatch watch; std::ssize(seconds) < rounds; seconds.push_back(watch.Lap())) {
    CHECK_EQ(reduce(rank.index == 0 ? 1 : 0, gloo::max<float>), 1);
    CHECK_EQ(reduce(1, gloo::sum<float>), rank.size);
  }
  reduce(0, gloo::sum<float>);  // So that no rank leaves while another is still timing.
  return seconds;
}

absl::StatusOr<int> Main(std::span<char*> words) {
  IgnoreWriteSignals();
  std::string way, where, rank_index, rank_count, round_count;
  CommandLine line("voter", "WHERE is the coordinator's address, or Gloo's meeting folder.", words);
  line.AddArgument("coordinator|ring|bcube", &way);
  line.AddArgument("WHERE", &where);
  line.AddArgument("RANK", &rank_index);
  line.AddArgument("RANKS", &rank_count);
  line.AddArgument("ROUNDS", &round_count);
  RETURN_IF_ERROR(line.Parse());
  Axis rank;
  ASSIGN_OR_RETURN(rank.index, CountIn(rank_index));
  ASSIGN_OR_RETURN(rank.size, CountIn(rank_count));
  ASSIGN_OR_RETURN(const int rounds, CountIn(round_count));
  ASSIGN_OR_RETURN(
      const std::vector<double> seconds,
      way == "coordinator" ? Vote(where, rounds) : AllReduce(where, rank, rounds, way == "ring"));
  std::cout << JsonList(seconds) << "\n";
  return kExitDone;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::Conclude(lockstep::Main(std::span(argv, argc)));
}
