#include "cli/cluster/steward.h"

#include <iostream>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "base/exit_code.h"
#include "base/log.h"
#include "base/signals.h"
#include "base/status_macros.h"
#include "coordinator/core/interventions.h"
#include "coordinator/core/names.h"
#include "coordinator/core/run_status.h"
#include "job/job_spec.h"
#include "job/layout.h"

namespace lockstep {
namespace {

constexpr absl::Duration kClusterPeriod = absl::Seconds(3);
constexpr absl::Duration kRecordPeriod = absl::Milliseconds(200);

// A run that has ended in another way has the state that `lockstep status` gives it.
constexpr char kStarting[] = "starting";
constexpr char kRunning[] = "running";
constexpr char kRefused[] = "refused";
constexpr char kFailed[] = "failed";

// A clock that has been set back must not hold anything up.
bool HasPassed(absl::Duration period, absl::Time since) {
  return absl::AbsDuration(absl::Now() - since) >= period;
}

std::string ChecksumOf(const std::string& text) {
  return absl::StrFormat("%08x", static_cast<uint32_t>(absl::ComputeCrc32c(text)));
}

// A failed run is tried again, so that outcome is not final.
bool IsFinal(const v1::RunState& state) {
  return state.has_finish() && state.finish().outcome() != v1::OUTCOME_FAILED;
}

}  // namespace

Steward::Steward(Options options, ReleaseObjects objects)
    : options_(std::move(options)), objects_(std::move(objects)) {}

absl::StatusOr<int> Steward::Run() {
  const std::atomic<int>& signals = CatchStopSignals();
  while (!stopping_ || coordinator_ != Coordinator::kNone) {
    if (!stopping_) {
      Synchronise();
      if (change_pending_ && verdict_ == Verdict::kAccepted) BecomeStarting();
      ReviveIfAsked();
      RETURN_IF_ERROR(StartCoordinatorIfDue());
      RETURN_IF_ERROR(StartCheckIfDue());
    }
    const Children::Activity activity = children_.Await();
    for (const std::string& line : activity.lines) OnLine(line);
    for (const Children::Exit& exit : activity.exits) {
      if (exit.pid == check_pid_) OnCheckExit(exit);
      if (exit.pid == coordinator_pid_) OnCoordinatorExit(exit);
    }
    WatchCoordinator();
    if (signals != 0 && !std::exchange(stopping_, true)) DismissCoordinator();
    if (options_.health != nullptr && !children_.AnyFrozen()) options_.health->Pulse();
  }
  return kExitDone;
}

// Kubernetes --------------------------------------------------------------------------------------

// While the API is away, the run goes on as it was last wanted. Only a first coordinator has to
// wait for the credentials, since later ones find the last copy.
void Steward::Synchronise() {
  if (report_ == written_ && !HasPassed(kClusterPeriod, synchronised_)) return;
  absl::Status status;
  if (!options_.credentials.empty()) status = objects_.CopyCredentials(options_.credentials);
  if (status.ok() || wanted_) status.Update(ReadCluster());
  if (wanted_) status.Update(WriteCluster());
  synchronised_ = absl::Now();
  written_ = report_;
  if (!status.ok() && status.message() != cluster_error_) Log(status.message());
  cluster_error_ = status.message();
}

absl::Status Steward::ReadCluster() {
  ASSIGN_OR_RETURN(WantedRun wanted, objects_.ReadWantedRun());
  if (wanted_) {
    wanted_ = std::move(wanted);
  } else {
    ASSIGN_OR_RETURN(RunReport left, objects_.ReadReport());
    wanted_ = std::move(wanted);
    TakeOver(std::move(left));
  }
  // A stop outranks whatever was applied before it.
  if (std::exchange(just_stopped_, false)) report_.request = Request();
  if (report_.request != Request()) OnNewRequest();
  return absl::OkStatus();
}

// The pods follow the job that is being served, so a job that is refused takes and frees no GPU.
absl::Status Steward::WriteCluster() {
  absl::Status status;
  if (!wanted_->external && (is_running() || has_ended())) {
    const bool needs_workers = is_running() && !is_external();
    status = objects_.ScaleWorkers(needs_workers ? wanted_->PodsFor(recorded_ranks_) : 0);
  }
  status.Update(objects_.WriteReport(report_));
  return status;
}

// `left` is the report of the pod before this one, and is empty in a new release.
void Steward::TakeOver(RunReport left) {
  report_ = std::move(left);
  if (report_.state.empty()) report_.state = kStarting;
  if (!is_running()) return;
  const Record::Header header = Record::ReadHeaderIn(options_.folder).value_or(Record::Header());
  if (header.run_id != report_.run_id) return BecomeStarting();  // The volume is another one.
  recorded_ranks_ = WorldSize(header.job.spec().parallel());
  recorded_external_ = IsExternal(header.job.spec());
  if (!job_differs() && report_.refused_change.empty()) verdict_ = Verdict::kAccepted;
  // That pod may have died between the run's end and its report.
  EndIfTheRecordSaysSo();
}

void Steward::OnNewRequest() {
  if (has_ended()) BecomeStarting();
  report_.request = Request();
  verdict_ = Verdict::kUnchecked;
  children_.Signal(std::exchange(check_pid_, 0), SIGKILL);
}

std::string Steward::Request() const {
  return ChecksumOf(absl::StrCat(wanted_->revision, " ", options_.pod_template, " ", wanted_->job));
}

std::string Steward::WantedJob() const {
  return ChecksumOf(absl::StrCat(absl::StrJoin(options_.coordinator_flags, " "), wanted_->job));
}

// The run's state ---------------------------------------------------------------------------------

bool Steward::is_running() const { return report_.state == kRunning; }

bool Steward::has_ended() const { return report_.state != kStarting && !is_running(); }

bool Steward::is_external() const { return is_running() ? recorded_external_ : wanted_->external; }

void Steward::BecomeStarting() {
  report_ = {.state = kStarting, .request = Request()};
  change_pending_ = false;
  failures_ = 0;
  DismissCoordinator();  // It may be lingering.
}

// The coordinator has opened the record, and stored its job there.
void Steward::BecomeRunning() {
  if (!is_running()) report_.message.clear();
  report_.state = kRunning;
  if (!new_job_.empty()) report_.served_job = new_job_;
  const absl::StatusOr<Record::Header> header = Record::ReadHeaderIn(options_.folder);
  if (header.ok()) report_.run_id = header->run_id;
  recorded_ranks_ = header.ok() ? WorldSize(header->job.spec().parallel()) : wanted_->ranks;
  recorded_external_ = header.ok() ? IsExternal(header->job.spec()) : wanted_->external;
}

// A coordinator that is still there lingers for Prometheus, and then exits by itself.
void Steward::BecomeEnded(const std::string& state, const std::string& message) {
  just_stopped_ = state == NameOf(v1::STATE_STOPPED);
  change_pending_ =
      is_running() && job_differs() && verdict_ != Verdict::kRefused && !just_stopped_;
  if (change_pending_ && report_.refused_change.empty())
    report_.refused_change = "the run has ended before the changed job could be checked";
  if (!change_pending_) children_.Signal(std::exchange(check_pid_, 0), SIGKILL);
  report_.state = state;
  report_.message = message;
  if (coordinator_ != Coordinator::kNone) coordinator_ = Coordinator::kLeaving;
  Log(absl::StrCat("the run's state is ", state, ", so it needs no workers"));
}

bool Steward::EndIfTheRecordSaysSo() {
  if (is_external() || !IsFinal(RecordedState())) return false;
  const absl::StatusOr<Record::Header> header = Record::ReadHeaderIn(options_.folder);
  if (!header.ok()) return false;
  const v1::RunStatus status = StoredStatus(header->run_id, header->job.spec(), header->state);
  BecomeEnded(status.state() == v1::STATE_FAILED ? kRefused : NameOf(status.state()),
              status.detail());
  return true;
}

// A run that an operator has stopped stays stopped, whatever is recorded for its next start.
void Steward::ReviveIfAsked() {
  const bool over =
      report_.state == NameOf(v1::STATE_DONE) || report_.state == NameOf(v1::STATE_DIVERGED);
  if (!over || !HasPassed(kClusterPeriod, record_read_)) return;
  record_read_ = absl::Now();
  if (RecordedState().interventions().empty()) return;
  const absl::StatusOr<Record::Header> header = Record::ReadHeaderIn(options_.folder);
  if (!header.ok() || !IsRevived(header->state, header->job.spec().steps())) return;
  verdict_ = Verdict::kUnchecked;
  BecomeStarting();
}

void Steward::Refuse(const std::string& why) {
  verdict_ = Verdict::kRefused;
  if (report_.state == kStarting) return BecomeEnded(kRefused, why);
  report_.refused_change = why;
  Log("the run keeps the job that it has");
}

void Steward::CountFailure(const std::string& what) {
  const int64_t steps = RecordedState().totals().steps();
  if (std::exchange(steps_at_failure_, steps) != steps) failures_ = 0;
  report_.message = what;
  // Giving up frees the workers' GPUs, and an external run has none to free.
  if (is_external() || ++failures_ <= options_.max_restarts) return;
  BecomeEnded(kFailed,
              absl::StrCat("gave up after ", options_.max_restarts,
                           " restarts with no new step (coordinator.backoffLimit): ", what));
}

v1::RunState Steward::RecordedState() const {
  const absl::StatusOr<Record> record = Record::OpenToRead(options_.folder);
  return record.ok() ? record->ReadState().value_or(v1::RunState()) : v1::RunState();
}

// The children ------------------------------------------------------------------------------------

absl::Status Steward::StartCoordinatorIfDue() {
  if (!wanted_ || coordinator_ != Coordinator::kNone || has_ended()) return absl::OkStatus();
  const bool brings_job = job_differs() && verdict_ == Verdict::kAccepted;
  if (!(brings_job || is_running()) || !coordinator_pace_.MayStart(absl::Now()))
    return absl::OkStatus();
  const int hosts = wanted_->PodsFor(brings_job ? wanted_->ranks : recorded_ranks_);
  std::vector<std::string> flags = {absl::StrCat("--hosts=", hosts)};
  if (!brings_job) flags.emplace_back("--same-job");
  ASSIGN_OR_RETURN(coordinator_pid_, Start("lockstep-coordinator", std::move(flags)));
  coordinator_ = Coordinator::kStarting;
  coordinator_pace_.OnStart(absl::Now());
  new_job_ = brings_job ? WantedJob() : "";
  last_of_coordinator_.clear();
  return absl::OkStatus();
}

// A check waits for a coordinator that is starting, which may have yet to read the job's file.
absl::Status Steward::StartCheckIfDue() {
  if (!wanted_ || (has_ended() && !change_pending_) || verdict_ != Verdict::kUnchecked)
    return absl::OkStatus();
  if (check_pid_ != 0 || coordinator_ == Coordinator::kStarting ||
      !check_pace_.MayStart(absl::Now()))
    return absl::OkStatus();
  ASSIGN_OR_RETURN(check_pid_, Start("lockstep", {"check"}));
  check_pace_.OnStart(absl::Now());
  last_of_check_.clear();
  return absl::OkStatus();
}

absl::StatusOr<pid_t> Steward::Start(const std::string& program, std::vector<std::string> words) {
  RETURN_IF_ERROR(WriteFileAtomically(options_.job_file, wanted_->job));
  words.push_back("--job=" + options_.job_file.string());
  words.push_back("--run-dir=" + options_.folder.path.string());
  words.insert(words.end(), options_.coordinator_flags.begin(), options_.coordinator_flags.end());
  return children_.Start(program, std::move(words));
}

// A coordinator that does not serve yet has nothing to save, and may be waiting for the lock.
void Steward::DismissCoordinator() {
  if (coordinator_ == Coordinator::kNone) return;
  children_.Signal(coordinator_pid_, coordinator_ == Coordinator::kStarting ? SIGKILL : SIGTERM);
  coordinator_ = Coordinator::kLeaving;
}

// A coordinator's first pulse comes from its main loop, so the record is then its own.
void Steward::WatchCoordinator() {
  if (coordinator_ == Coordinator::kStarting && children_.HasPulsed(coordinator_pid_)) {
    coordinator_ = Coordinator::kServing;
    BecomeRunning();
    record_read_ = absl::InfinitePast();
  }
  if (coordinator_ != Coordinator::kServing || !HasPassed(kRecordPeriod, record_read_)) return;
  record_read_ = absl::Now();
  if (EndIfTheRecordSaysSo() || report_.message.empty()) return;
  if (RecordedState().totals().steps() > steps_at_failure_) report_.message.clear();
}

void Steward::OnLine(const std::string& line) {
  std::cerr << line + "\n";
  std::string_view said = line;
  if (absl::ConsumePrefix(&said, "lockstep-coordinator: ")) last_of_coordinator_ = said;
  if (absl::ConsumePrefix(&said, "lockstep: ")) last_of_check_ = said;
}

void Steward::OnCheckExit(const Children::Exit& exit) {
  check_pid_ = 0;
  const std::string why = exit.unexplained() ? exit.Describe() : last_of_check_;
  if (exit.code() == kExitBadInput) return Refuse(why);
  if (exit.code() == kExitDone) {
    verdict_ = Verdict::kAccepted;
    report_.refused_change.clear();
    if (job_differs()) DismissCoordinator();
    return;
  }
  // The fault may pass, so the check is repeated.
  check_pace_.OnExit(exit.killed(), absl::Now());
  if (report_.state == kStarting) return CountFailure(why);
  report_.refused_change = why;
}

void Steward::OnCoordinatorExit(const Children::Exit& exit) {
  const Coordinator was = std::exchange(coordinator_, Coordinator::kNone);
  coordinator_pid_ = 0;
  const bool never_served = was == Coordinator::kStarting;
  // Once an external coordinator serves, this code only repeats what its last ranks were told.
  const bool refused = exit.code() == kExitBadInput && (never_served || !recorded_external_);
  const bool ran_to_the_end = exit.run_is_over() && !refused;
  // With a run that is over and no --linger, a coordinator exits before its first pulse.
  if (never_served && ran_to_the_end) BecomeRunning();
  // Until a coordinator has served, the record may have the outcome of an earlier attempt.
  const bool record_is_its_own = was == Coordinator::kServing || ran_to_the_end;
  if (is_running() && record_is_its_own && EndIfTheRecordSaysSo()) return;
  if (was == Coordinator::kLeaving) return;
  if (exit.unexplained()) Log(exit.Describe());
  coordinator_pace_.OnExit(exit.killed(), absl::Now());

  const std::string why = exit.unexplained() ? exit.Describe() : last_of_coordinator_;
  // A run that has a job to go back to does not wait for a fault of the new one to pass.
  const bool new_job_failed = never_served && !new_job_.empty() && !exit.killed();
  if (new_job_failed && new_job_ != WantedJob()) return;
  if (new_job_failed && (refused || is_running())) return Refuse(why);
  if (refused) return BecomeEnded(kRefused, why);
  CountFailure(why);
}

}  // namespace lockstep
