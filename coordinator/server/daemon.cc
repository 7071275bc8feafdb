#include "coordinator/server/daemon.h"

#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <future>
#include <list>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "base/log.h"
#include "base/net.h"
#include "base/status_macros.h"
#include "checkpoint/manifest.h"
#include "coordinator/record/explain.h"
#include "coordinator/server/checkpoint_store.h"
#include "coordinator/server/metrics.h"
#include "coordinator/server/resume.h"
#include "coordinator/server/streams.h"
#include "job/job_file.h"
#include "nlohmann/json.hpp"
#include "storage/local_storage.h"

namespace lockstep {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(25);
constexpr absl::Duration kPulsePeriod = absl::Milliseconds(250);
constexpr absl::Duration kWriteRetryPause = absl::Seconds(1);

// The time of day at start-up, carried on by a steady clock. Setting the system's trips no
// deadline.
absl::Time Now() {
  const auto steady = [] {
    return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
  };
  static const absl::Time origin = absl::Now() - steady();
  return origin + steady();
}

class Daemon final : private Desk {
 public:
  Daemon(OpenedRun& opened, Health* health, const std::atomic<int>& signal)
      : opened_(opened),
        health_(health),
        signal_(signal),
        run_(opened.setup, Now()),
        metrics_(opened.setup.job.spec()),
        pruner_(LocalStorage(), opened.setup.checkpoint_root, opened.setup.run_id) {}

  // The run is in the record before anyone can find the coordinator.
  absl::Status Listen(const CoordinatorOptions& options) {
    ASSIGN_OR_RETURN(streams_, Streams::Listen(options.listen, options.credentials));
    RETURN_IF_ERROR(CarryOutEffects());
    ASSIGN_OR_RETURN(const HostPort metrics, metrics_.Serve(options.metrics_listen));
    const std::string workers = streams_->address().ToString();
    if (run_.exit()) return absl::OkStatus();
    Log(absl::StrCat("listening on ", workers, ", metrics at http://", metrics.ToString(),
                     "/metrics"));
    const nlohmann::json endpoints = {
        {"pid", getpid()}, {"listen", workers}, {"metrics_listen", metrics.ToString()}};
    return WriteFileAtomically(options.folder.endpoints(), endpoints.dump() + "\n");
  }

  absl::StatusOr<int> Serve() {
    while (!run_.exit()) {
      const std::vector<Streams::Event> events =
          backlog_.empty() ? Take(kTick) : std::exchange(backlog_, {});
      events_taken_ = Now();
      run_.Tick(events_taken_);
      if (signal_ != 0) run_.OnStopSignal();
      for (const auto& [stream, message] : events) {
        message ? run_.OnMessage(stream, *message) : run_.OnStreamClosed(stream);
      }
      RETURN_IF_ERROR(CarryOutEffects());
      streams_->Attend(*this);
      RETURN_IF_ERROR(failure_);
    }
    if (!run_.state().has_finish() || !said_ending_) Log(run_.exit()->message());
    return run_.exit()->outcome();
  }

 private:
  v1::RunStatus GetStatus() override {
    v1::RunStatus status = run_.Status();
    if (blocked_) status.set_state(v1::STATE_BLOCKED);
    return status;
  }

  absl::StatusOr<v1::Explanation> Explain(int64_t step) override {
    return lockstep::Explain(opened_.record, opened_.setup.job, step);
  }

  absl::StatusOr<v1::RunStatus> Command(v1::CommandRequest::Kind kind) override {
    if (blocked_ || !failure_.ok())
      return absl::UnavailableError("the record cannot be written, so no command can be taken");
    RETURN_IF_ERROR(run_.OnCommand(kind));
    RETURN_IF_ERROR(failure_ = CarryOutEffects());
    return GetStatus();
  }

  // Touching the lock file shows `lockstep train` that the coordinator has not hung.
  std::vector<Streams::Event> Take(absl::Duration timeout) {
    if (Now() - last_pulse_ >= kPulsePeriod) {
      futimens(opened_.lock.get(), nullptr);
      last_pulse_ = Now();
      if (health_ != nullptr) health_->Pulse();
      metrics_.Show(GetStatus());
    }
    return streams_->Take(timeout);
  }

  absl::Status CarryOutEffects() {
    std::erase_if(manifests_, [&](auto& entry) {
      if (entry.second.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
      run_.OnManifestWritten(entry.first, entry.second.get());
      return true;
    });
    Effects effects = run_.TakeEffects();
    RETURN_IF_ERROR(WritePatiently(effects.writes));
    for (const Send& send : effects.sends) streams_->Deliver(send);
    for (const StreamId stream : effects.hang_ups) streams_->HangUp(stream);
    if (effects.writes.step) metrics_.OnDecisionSent(*effects.writes.step, Now() - events_taken_);
    if (effects.writes.state) metrics_.Show(GetStatus());
    for (const v1::Event& event : effects.writes.events) {
      if (event.kind() != v1::Event::KIND_JOIN) Log(event.message());
      said_ending_ |= event.kind() == v1::Event::KIND_END;
    }
    for (const std::string& notice : effects.notices) Log(notice);
    if (effects.prune) pruner_.Start(*effects.prune);
    // On other threads, since shared storage may be slower than a step.
    for (auto& [name, manifest] : effects.manifests)
      manifests_.emplace_back(
          name, std::async(std::launch::async, WriteManifest, std::ref(LocalStorage()),
                           opened_.setup.checkpoint_root + "/" + name, std::move(manifest)));
    return absl::OkStatus();
  }

  // While the record cannot be written, the state machine stands still and nothing that it decided
  // is sent. Heartbeats are answered, so that the workers keep their state.
  absl::Status WritePatiently(const Writes& writes) {
    const auto write = [&] { return opened_.record.Write(opened_.setup.run_id, writes); };
    absl::Status status = write();
    if (!absl::IsUnavailable(status)) return status;
    Log(absl::StrCat("the run is paused, since the record cannot be written: ", status.message(),
                     ". Free some space there."));
    blocked_ = true;
    const absl::Time deadline =
        Now() + ToDuration(opened_.setup.job.spec().faults().step_timeout());
    for (absl::Time retry = Now();
         absl::IsUnavailable(status) && signal_ == 0 && Now() < deadline;) {
      for (Streams::Event& event : Take(kTick)) {
        if (!event.message || !event.message->has_heartbeat()) {
          backlog_.push_back(std::move(event));
          continue;
        }
        Send answer = {.to = {event.stream}};
        answer.message.mutable_heartbeat();
        streams_->Deliver(answer);
      }
      streams_->Attend(*this);
      if (Now() - retry < kWriteRetryPause) continue;
      status = write();
      retry = Now();
    }
    RETURN_IF_ERROR(status);
    blocked_ = false;
    Log("the record can be written again, and the run goes on");
    return absl::OkStatus();
  }

  OpenedRun& opened_;
  Health* const health_;
  const std::atomic<int>& signal_;
  Run run_;
  Metrics metrics_;
  Pruner pruner_;
  std::list<std::pair<std::string, std::future<absl::Status>>> manifests_;
  std::unique_ptr<Streams> streams_;
  std::vector<Streams::Event> backlog_;
  absl::Time events_taken_;
  absl::Time last_pulse_;
  bool blocked_ = false;
  bool said_ending_ = false;
  absl::Status failure_;  // Met while carrying out a command.
};

}  // namespace

absl::StatusOr<int> RunCoordinator(const CoordinatorOptions& options,
                                   const std::atomic<int>& signal) {
  const v1::ResolvedJob& job = options.job;
  ASSIGN_OR_RETURN(OpenedRun opened,
                   OpenRun(options.folder, job, options.adopt_checkpoint, options.lock_timeout));
  opened.setup.linger = options.linger;
  opened.setup.new_workers = options.new_workers;
  opened.setup.read_step = [&](int64_t step) { return opened.record.ReadStep(step); };

  if (const int64_t step = opened.setup.state.head().decision().step(); step > 0) {
    Log(absl::StrCat("run ", opened.setup.run_id, ": the record has ", step, " of ",
                     job.spec().steps(), " steps"));
  } else {
    Log(absl::StrCat(
        "run ", opened.setup.run_id, ": ", job.parameters(), " parameters from ",
        job.weight_files().empty() ? "seeded random weights" : job.spec().model().from(), ", ",
        job.train_tokens(), " tokens of data"));
    for (const std::string& notice : job.notices()) Log("notice: " + notice);
  }

  Daemon daemon(opened, options.health, signal);
  const absl::Cleanup remove_endpoints = [&] { unlink(options.folder.endpoints().c_str()); };
  RETURN_IF_ERROR(daemon.Listen(options));
  return daemon.Serve();
}

}  // namespace lockstep
