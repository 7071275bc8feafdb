// The Kubernetes objects of one release of the chart, as far as its steward reads and changes them.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "cli/cluster/kubernetes_api.h"

namespace lockstep {

// What the user has applied, from the ConfigMap RELEASE-job.
struct WantedRun {
  std::string job;       // The job file's text.
  std::string revision;  // Helm's, which `helm template` leaves at 1.
  int ranks = 0;         // Of that job.
  int standbys = 0;
  int per_pod = 1;
  bool external = false;  // The job is external, so the release has no Deployment of workers.

  int PodsFor(int job_ranks) const { return (job_ranks + standbys + per_pod - 1) / per_pod; }
};

// What `kubectl` shows of the run, in the ConfigMap RELEASE-status. See docs/kubernetes.md.
struct RunReport {
  std::string state;
  std::string message;
  std::string refused_change;
  // A checksum of all that the user had applied. A run that has ended stays so until that changes.
  std::string request;
  // The run in the record, and a checksum of its job with the coordinator's flags.
  std::string run_id;
  std::string served_job;

  bool operator==(const RunReport&) const = default;
};

// Each method that changes an object first reads it, and writes only if it differs.
class ReleaseObjects {
 public:
  ReleaseObjects(KubernetesApi api, std::string release)
      : api_(std::move(api)), release_(std::move(release)) {}

  absl::StatusOr<WantedRun> ReadWantedRun() const;
  absl::StatusOr<RunReport> ReadReport() const;
  absl::Status WriteReport(const RunReport& report) const;
  absl::Status ScaleWorkers(int pods) const;

  // Fills the chart's Secret if it is empty, and copies its keys to files in `folder`. A mounted
  // Secret would get them up to a minute later.
  absl::Status CopyCredentials(const std::filesystem::path& folder) const;

 private:
  absl::StatusOr<nlohmann::json> FillSecret(const nlohmann::json& secret) const;

  KubernetesApi api_;
  std::string release_;
};

}  // namespace lockstep
