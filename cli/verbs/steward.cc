// `lockstep steward` is what the chart runs in the coordinator's pod.
#include "cli/cluster/steward.h"

#include "base/command_line.h"
#include "base/signals.h"
#include "base/status_macros.h"
#include "cli/verbs/verbs.h"

namespace lockstep {

absl::StatusOr<int> StewardVerb(CommandLine& line) {
  constexpr int kMostRestarts = 1'000'000'000;
  // This comes first because a container's PID 1 never gets a signal that it has no handler for.
  CatchStopSignals();
  Steward::Options options;
  std::string release, job_file, run_dir, health_listen;
  std::string account = "/var/run/secrets/kubernetes.io/serviceaccount";
  line.AddText("release", "NAME", &release, "of the chart").Required();
  line.AddText("job", "FILE", &job_file, "where to write the release's job").Required();
  line.AddText("run-dir", "DIR", &run_dir, "where the record goes").Required();
  line.AddText("credentials", "DIR", &options.credentials,
               "fill the release's Secret if it is empty, and copy it here");
  line.AddText("pod-template", "TEXT", &options.pod_template,
               "a run that has ended starts again when this changes");
  line.AddNumber("max-restarts", 0, kMostRestarts, &options.max_restarts,
                 "of the coordinator, with no new step (50). An external run has no limit");
  line.AddText("service-account", "DIR", &account, "its token, CA and namespace (the pod's)");
  line.AddText("health-listen", "HOST:PORT", &health_listen, "for gRPC health probes (none)");
  line.AddPassedOn("COORDINATOR_FLAG", &options.coordinator_flags);
  RETURN_IF_ERROR(line.Parse());

  ASSIGN_OR_RETURN(KubernetesApi api, KubernetesApi::Open(account));
  ASSIGN_OR_RETURN(const std::unique_ptr<Health> health, Health::Serve(health_listen));
  options.job_file = job_file;
  options.folder = {run_dir};
  options.health = health.get();
  return Steward(std::move(options), ReleaseObjects(std::move(api), release)).Run();
}

}  // namespace lockstep
