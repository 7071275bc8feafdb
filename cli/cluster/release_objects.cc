#include "cli/cluster/release_objects.h"

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "base/error.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "rpc/new_credentials.h"
#include "storage/file.h"

namespace lockstep {
namespace {

using Json = nlohmann::json;

constexpr char kCore[] = "api/v1";
constexpr char kApps[] = "apis/apps/v1";
constexpr int64_t kMostSecretBytes = 1 << 20;

// The API leaves out a `data` that is empty.
Json DataOf(const Json& object) { return object.value("data", Json::object()); }

}  // namespace

absl::StatusOr<WantedRun> ReleaseObjects::ReadWantedRun() const {
  const std::string name = "configmaps/" + release_ + "-job";
  ASSIGN_OR_RETURN(const Json object, api_.Get(kCore, name));
  const Json data = DataOf(object);
  WantedRun wanted = {.job = data.value("job.json", ""), .revision = data.value("revision", "")};
  wanted.external = data.value("workload", "") == "external";
  const auto read = [&](const char* key, int least, int& number) {
    return absl::SimpleAtoi(data.value(key, ""), &number) && number >= least;
  };
  if (!read("ranks", 1, wanted.ranks) || !read("standbys", 0, wanted.standbys) ||
      !read("perPod", 1, wanted.per_pod))
    return BadInput(name, ": lacks a number in ranks, standbys or perPod. Apply the chart again.");
  return wanted;
}

absl::StatusOr<RunReport> ReleaseObjects::ReadReport() const {
  ASSIGN_OR_RETURN(const Json object, api_.Get(kCore, "configmaps/" + release_ + "-status"));
  const Json data = DataOf(object);
  return RunReport{.state = data.value("state", ""),
                   .message = data.value("message", ""),
                   .refused_change = data.value("refusedChange", ""),
                   .request = data.value("request", ""),
                   .run_id = data.value("runId", ""),
                   .served_job = data.value("servedJob", "")};
}

// The state is a label too, which `kubectl get` can select by and show as a column.
absl::Status ReleaseObjects::WriteReport(const RunReport& report) const {
  ASSIGN_OR_RETURN(const RunReport written, ReadReport());
  if (written == report) return absl::OkStatus();
  Json changes;
  changes["metadata"]["labels"]["lockstep/state"] = report.state;
  changes["data"] = {{"state", report.state},
                     {"message", report.message},
                     {"refusedChange", report.refused_change},
                     {"request", report.request},
                     {"servedJob", report.served_job},
                     {"runId", report.run_id}};
  return api_.Patch(kCore, "configmaps/" + release_ + "-status", changes).status();
}

absl::Status ReleaseObjects::ScaleWorkers(int pods) const {
  const std::string name = "deployments/" + release_ + "-workers/scale";
  ASSIGN_OR_RETURN(const Json scale, api_.Get(kApps, name));
  if (scale.value("/spec/replicas"_json_pointer, 0) == pods) return absl::OkStatus();
  Json changes;
  changes["spec"]["replicas"] = pods;
  RETURN_IF_ERROR(api_.Patch(kApps, name, changes).status());
  Log(absl::StrCat("scaled the workers' pods to ", pods));
  return absl::OkStatus();
}

absl::Status ReleaseObjects::CopyCredentials(const std::filesystem::path& folder) const {
  ASSIGN_OR_RETURN(Json secret, api_.Get(kCore, "secrets/" + release_ + "-credentials"));
  if (DataOf(secret).empty()) {
    ASSIGN_OR_RETURN(secret, FillSecret(secret));
  }
  const Json data = DataOf(secret);
  for (const auto& [key, encoded] : data.items()) {
    std::string contents;
    absl::Base64Unescape(encoded.get<std::string>(), &contents);
    if (ReadFile(folder / key, kMostSecretBytes).value_or("") != contents)
      RETURN_IF_ERROR(WriteFileAtomically(folder / key, contents));
  }
  return absl::OkStatus();
}

absl::StatusOr<Json> ReleaseObjects::FillSecret(const Json& secret) const {
  const std::string service = "lockstep-" + release_;
  const std::string qualified = service + "." + api_.name_space();
  ASSIGN_OR_RETURN(const auto files, NewCredentials({service, qualified, qualified + ".svc"}));
  Json changes;
  // With the version, the patch fails if another steward has filled the Secret meanwhile.
  changes["metadata"]["resourceVersion"] =
      secret.value("/metadata/resourceVersion"_json_pointer, "");
  changes["metadata"]["annotations"]["lockstep/filled-by"] = "steward";
  for (const auto& [key, contents] : files) changes["data"][key] = absl::Base64Escape(contents);
  ASSIGN_OR_RETURN(Json filled, api_.Patch(kCore, "secrets/" + release_ + "-credentials", changes));
  Log("made new certificates and tokens");
  return filled;
}

}  // namespace lockstep
