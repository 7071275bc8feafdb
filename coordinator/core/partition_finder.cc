#include "coordinator/core/partition_finder.h"

#include <algorithm>
#include <ranges>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr int kMostWitnesses = 8;
constexpr size_t kMostHostsNamed = 4;

bool IsLoopback(const v1::Beacon& beacon) {
  return beacon.address().starts_with("127.") || beacon.address() == "::1";
}

std::string PlaceOf(const v1::Join& worker) {
  return Printable(absl::StrCat(worker.host(), " (", worker.beacon().address(), ")"));
}

}  // namespace

PartitionFinder::PartitionFinder(const Membership& members, const RunClock& clock, Outbox& outbox,
                                 absl::Duration heartbeat_timeout)
    : members_(members), clock_(clock), outbox_(outbox), heartbeat_timeout_(heartbeat_timeout) {
  Reset();
}

void PartitionFinder::Reset() {
  pause_ = heartbeat_timeout_ / 2;
  next_survey_ = clock_.now() + pause_;
  asked_about_break_ = suspected_ = false;
  partition_.reset();
}

void PartitionFinder::Watch(bool broken) {
  int64_t progress = 0;
  for (const Member* holder : members_.holders())
    progress += holder->progress.step() + holder->progress.collectives();
  if (std::exchange(progress_, progress) != progress && !broken) Reset();

  // A worker that does not answer has died or hangs, which its heartbeats will show.
  if (survey_ && clock_.now() > survey_->deadline) {
    survey_.reset();
    suspected_ = false;
  }
  if (survey_) return;
  const bool newly_broken = broken && !std::exchange(asked_about_break_, true);
  if (newly_broken || clock_.now() >= next_survey_) StartSurvey();
}

void PartitionFinder::Calibrate() {
  if (!members_.holders().front()->identity.beacon().carries_collectives()) StartSurvey();
}

void PartitionFinder::StartSurvey() {
  const absl::Duration timeout = heartbeat_timeout_ / 4;
  Survey survey = {.deadline = clock_.now() + timeout + heartbeat_timeout_,
                   .workers_seen = members_.CountAvailable()};
  v1::Survey question;
  std::vector<StreamId> asked;
  std::set<std::string> seen;
  int witnesses = 0;
  std::vector<const Member*> members = members_.Everyone();
  std::ranges::stable_partition(members, [](const Member* one) { return one->rank.has_value(); });
  for (const Member* member : members) {
    if (!member->stream || !member->identity.has_beacon()) continue;
    if (!seen.insert(PlaceOf(member->identity)).second) continue;
    if (!member->rank && ++witnesses > kMostWitnesses) break;
    if (member->rank) {
      survey.awaited.insert(static_cast<int>(survey.sites.size()));
      asked.push_back(*member->stream);
    }
    survey.sites.push_back({member->identity, member->rank.has_value()});
    *question.add_beacons() = member->identity.beacon();
  }
  next_survey_ = clock_.now() + pause_;
  survey_.reset();
  if (asked.size() < 2) {
    suspected_ = false;
    return;
  }
  question.set_number(++number_);
  question.set_timeout_millis(absl::ToInt64Milliseconds(timeout));
  *outbox_.To(std::move(asked)).mutable_survey() = std::move(question);
  survey_ = std::move(survey);
}

void PartitionFinder::AddResult(const Member& holder, const v1::SurveyResult& result) {
  if (!survey_ || result.number() != number_) return;
  const std::vector<Site>& sites = survey_->sites;
  const auto own = std::ranges::find(sites, holder.identity.incarnation(),
                                     [](const Site& site) { return site.speaker.incarnation(); });
  const int from = static_cast<int>(own - sites.begin());
  if (survey_->awaited.erase(from) == 0) return;
  const std::set<int> unreachable(result.unreachable().begin(), result.unreachable().end());
  for (int to = 0; to < std::ssize(sites); ++to) {
    if (to == from) continue;
    const v1::Beacon& beacon = sites[to].speaker.beacon();
    if (!unreachable.contains(to)) {
      ever_reached_.insert(beacon.address());
    } else if (Matters(beacon)) {
      survey_->failed.emplace(from, to);
    }
  }
  if (survey_->awaited.empty()) Conclude(*std::exchange(survey_, std::nullopt));
}

// Collectives may work where a beacon never has. NCCL chooses its own network, and Gloo connects
// each pair in one direction only, which may spare it a peer's loopback address.
bool PartitionFinder::Matters(const v1::Beacon& beacon) const {
  if (IsLoopback(beacon)) return beacon.carries_collectives() && asked_about_break_;
  return beacon.carries_collectives() || ever_reached_.contains(beacon.address());
}

void PartitionFinder::Conclude(const Survey& survey) {
  std::vector<std::set<int>> conflicts(survey.sites.size());
  bool among_holders = false;
  for (const auto& [from, to] : survey.failed) {
    conflicts[from].insert(to);
    conflicts[to].insert(from);
    among_holders |= survey.sites[to].has_rank;
  }
  if (!among_holders) {
    suspected_ = false;
    partition_.reset();
    pause_ = std::min(2 * pause_, 2 * heartbeat_timeout_);
    return;
  }
  // One lost packet can fail a connection, so a second survey follows at once.
  if (!partition_ && !std::exchange(suspected_, true)) {
    next_survey_ = clock_.now();
    return;
  }
  suspected_ = false;
  pause_ = heartbeat_timeout_ / 2;
  partition_ = Describe(survey, conflicts);
}

Partition PartitionFinder::Describe(const Survey& survey,
                                    const std::vector<std::set<int>>& conflicts) const {
  const std::vector<Site>& sites = survey.sites;
  const auto has_rank = [&](int site) { return sites[site].has_rank; };
  const auto blame = [&](int site) {
    const Member* member = members_.FindByIncarnation(sites[site].speaker.incarnation());
    return std::tuple(has_rank(site) && std::ranges::any_of(conflicts[site], has_rank),
                      IsLoopback(sites[site].speaker.beacon()), conflicts[site].size(),
                      member != nullptr && members_.IsSuspect(*member));
  };
  const int worst =
      std::ranges::max(std::views::iota(0, static_cast<int>(sites.size())), {}, blame);

  std::vector<std::string> others;
  for (const int site : conflicts[worst] | std::views::take(kMostHostsNamed))
    others.push_back(PlaceOf(sites[site].speaker));
  if (conflicts[worst].size() > others.size())
    others.push_back(absl::StrCat(conflicts[worst].size() - others.size(), " more"));
  const v1::Join& culprit = sites[worst].speaker;
  std::string message =
      absl::StrCat("host ", PlaceOf(culprit), " is cut off from ", absl::StrJoin(others, ", "));
  if (IsLoopback(culprit.beacon()))
    message += ". Give its workers an --address that other hosts can reach";
  return {culprit.incarnation(), std::move(message), survey.workers_seen};
}

}  // namespace lockstep
