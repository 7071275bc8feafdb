#include "cli/relay/hosted_coordinator.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <csignal>
#include <iostream>
#include <utility>

#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "cli/launcher/children.h"
#include "cli/launcher/restart_pace.h"
#include "coordinator/record/endpoints.h"
#include "coordinator/record/record.h"
#include "job/job_spec.h"
#include "rpc/new_credentials.h"
#include "storage/file_error.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr absl::Duration kPoll = absl::Milliseconds(25);
// The relay of a rank that has just died needs up to half of this to end its own coordinator.
constexpr absl::Duration kLockPatience = absl::Seconds(15);
constexpr absl::Duration kStopPatience = absl::Seconds(10);

absl::StatusOr<Descriptor> Lock(const fs::path& path) {
  Descriptor lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (lock.get() < 0) return IoError(errno, path, "be written");
  for (const absl::Time deadline = absl::Now() + kLockPatience; absl::Now() < deadline;
       absl::SleepFor(kPoll)) {
    if (flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  }
  return BadInput(path.parent_path().string(),
                  ": another job, or another scaler of this program, is using this run folder. End "
                  "or close() that, or use another folder.");
}

}  // namespace

absl::StatusOr<std::unique_ptr<HostedCoordinator>> HostedCoordinator::Start(Options options) {
  std::unique_ptr<HostedCoordinator> hosted(new HostedCoordinator(std::move(options)));
  RETURN_IF_ERROR(hosted->PrepareFolder());
  std::promise<absl::StatusOr<int>> listening;
  std::future<absl::StatusOr<int>> listened = listening.get_future();
  hosted->thread_ = std::thread(&HostedCoordinator::Supervise, hosted.get(), std::move(listening));
  ASSIGN_OR_RETURN(const int port, listened.get());
  hosted->invitation_.set_port(port);
  return hosted;
}

HostedCoordinator::~HostedCoordinator() {
  stopping_ = true;
  if (thread_.joinable()) thread_.join();
  std::error_code ignored;
  if (lock_.get() >= 0) fs::remove_all(options_.folder.relay_credentials(), ignored);
}

absl::Status HostedCoordinator::PrepareFolder() {
  const RunFolder& folder = options_.folder;
  ASSIGN_OR_RETURN(const HostPort metrics,
                   HostPort::Parse("--metrics-listen", options_.metrics_listen));
  RETURN_IF_ERROR(CreateFolders(folder.path));
  ASSIGN_OR_RETURN(const Record::Header stored, Record::ReadAnyHeaderIn(folder));
  if (!stored.run_id.empty() && !IsExternal(stored.job.spec())) {
    return BadInput(folder.path.string(),
                    ": holds a run of Lockstep's own workers. Use another folder.");
  }
  ASSIGN_OR_RETURN(lock_, Lock(folder.path / "relay.lock"));

  // All else in the job comes from the program's settings.
  const fs::path job = folder.path / "relay-job.yaml";
  RETURN_IF_ERROR(WriteFileAtomically(
      job, absl::StrCat("workload: external\nworkers: ", options_.workers, "\n")));
  flags_ = {"--job=" + job.string(), "--run-dir=" + folder.path.string(), "--lock-timeout=2s"};
  flags_of_this_start_ = {
      "--new-workers", options_.public_name.empty() ? "--listen=127.0.0.1:0" : "--listen=0.0.0.0:0",
      "--metrics-listen=" + options_.metrics_listen};
  std::error_code ignored;
  fs::remove_all(folder.relay_credentials(), ignored);
  if (options_.public_name.empty() && metrics.IsLoopback()) return absl::OkStatus();
  return WriteCredentials();
}

absl::Status HostedCoordinator::WriteCredentials() {
  std::vector<std::string> names;
  if (!options_.public_name.empty()) names.push_back(options_.public_name);
  ASSIGN_OR_RETURN(const auto files, NewCredentials(names));
  const fs::path folder = options_.folder.relay_credentials();
  if (mkdir(folder.c_str(), S_IRWXU) != 0) return IoError(errno, folder, "be created");
  for (const auto& [name, contents] : files)
    RETURN_IF_ERROR(WriteFileAtomically(folder / name, contents));
  for (const auto& [flag, name] : {std::pair("--tls-cert=", "server.crt"),
                                   {"--tls-key=", "server.key"},
                                   {"--worker-token-file=", "worker-token"},
                                   {"--operator-token-file=", "operator-token"}})
    flags_.push_back(flag + (folder / name).string());
  credentials_ = {.tls = {.authority = folder / "ca.crt"}, .token_file = folder / "worker-token"};
  invitation_.set_authority(files.at("ca.crt"));
  invitation_.set_token(files.at("worker-token"));
  return absl::OkStatus();
}

void HostedCoordinator::Supervise(std::promise<absl::StatusOr<int>> listening) {
  Children children;
  RestartPace pace;
  pid_t pid = 0;
  bool has_listened = false;
  std::string last_line;
  absl::Time stop_deadline = absl::InfiniteFuture();
  while (pid != 0 ? absl::Now() < stop_deadline : !stopping_) {
    if (pid == 0 && pace.MayStart(absl::Now())) {
      std::vector<std::string> flags = flags_;
      flags.insert(flags.end(), flags_of_this_start_.begin(), flags_of_this_start_.end());
      const absl::StatusOr<pid_t> started = children.Start("lockstep-coordinator", flags);
      if (!started.ok() && !has_listened) return listening.set_value(started.status());
      pid = started.value_or(0);
      pace.OnStart(absl::Now());
    }
    if (stopping_ && stop_deadline == absl::InfiniteFuture()) {
      children.Signal(pid, SIGTERM);
      stop_deadline = absl::Now() + kStopPatience;
    }

    const Children::Activity activity = children.Await(kPoll);
    for (const std::string& line : activity.lines) {
      std::cerr << line + "\n";
      last_line = absl::StripPrefix(line, "lockstep-coordinator: ");
    }
    for (const Children::Exit& exit : activity.exits) {
      if (!has_listened && !exit.killed())
        return listening.set_value(BadInput(exit.unexplained() ? exit.Describe() : last_line));
      if (exit.unexplained()) Log(exit.Describe() + ", and is started again");
      pace.OnExit(exit.killed(), absl::Now());
      pid = 0;
    }
    if (has_listened) continue;
    if (const std::optional<int> port = KeepEndpointsOf(pid)) {
      has_listened = true;
      listening.set_value(*port);
    }
  }
}

std::optional<int> HostedCoordinator::KeepEndpointsOf(pid_t pid) {
  const std::optional<Endpoints> endpoints = ReadEndpoints(options_.folder);
  if (!endpoints || endpoints->pid != pid) return std::nullopt;
  flags_of_this_start_ = {"--same-job", "--listen=" + endpoints->listen,
                          "--metrics-listen=" + endpoints->metrics_listen};
  return HostPort::Parse("", endpoints->listen).value_or(HostPort()).port;
}

}  // namespace lockstep
