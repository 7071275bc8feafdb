#include "coordinator/core/trials.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <set>

#include "base/random.h"
#include "job/layout.h"

namespace lockstep {
namespace {

using Trials = google::protobuf::RepeatedPtrField<v1::Trial>;

constexpr int kMostTrials = 12;
// Between unlike devices, squared norms that are this close count as the same result.
constexpr double kRounding = 0.1;

// One worker's result for the work that one rank has at home.
struct Answer {
  Suspect by;
  uint64_t team = 0;  // A hash of the workers of the replica that computed it.
  const v1::LocalResult* result = nullptr;
};

class Scales {
 public:
  Scales(const Trials& trials, const v1::ParallelSpec& layout)
      : trials_(trials), layout_(layout), answers_(WorldSize(layout)) {
    const uint64_t first = trials[0].opinions(0).result().arithmetic();
    for (const v1::Trial& trial : trials) {
      std::vector<RandomKey> teams(layout.data(), RandomKey(0));
      for (int rank = 0; rank < trial.opinions_size(); ++rank)
        teams[ReplicaOf(rank)] = teams[ReplicaOf(rank)].For(trial.opinions(rank).worker());
      for (int rank = 0; rank < trial.opinions_size(); ++rank) {
        const v1::Trial::Opinion& opinion = trial.opinions(rank);
        devices_alike_ &= first != 0 && opinion.result().arithmetic() == first;
        answers_[RotatedRank(rank, trial.rotation(), layout)].push_back(
            {{opinion.worker(), rank}, teams[ReplicaOf(rank)].Bits(0), &opinion.result()});
      }
    }
  }

  Weighing Weigh() {
    const bool replicated = layout_.data() > 1;
    if (replicated && Count(1) == 0) return Again(1);
    if (Count(0) < 2) return Again(0);
    for (int rank = 0; rank < std::ssize(answers_); ++rank) Judge(rank);

    std::map<uint64_t, Suspect> wrong_once, wrong_often;
    for (const Suspect& one : errors_) {
      if (!wrong_once.emplace(one.worker, one).second) wrong_often.emplace(one.worker, one);
    }
    const bool spread = disputed_places_.size() > 1;
    if (!wrong_often.empty() && !spread) return {Weighing::kFaulty, 0, {ByRank(wrong_often)[0]}};
    if (!wrong_often.empty()) return {Weighing::kSpread, 0, ByRank(wrong_often)};
    if (const std::optional<int> rotation = UntriedRotation(); rotation && !unsettled_.empty())
      return Again(*rotation);
    if (!unsettled_.empty())
      return {spread ? Weighing::kSpread : Weighing::kSplit, 0, ByRank(unsettled_)};
    // The update needs the right gradients in the ranks' memory, each rank's from its own share.
    if (trials_.rbegin()->rotation() == 0 && last_is_right_)
      return {Weighing::kSound, 0, ByRank(wrong_once)};
    return trials_.size() < kMostTrials ? Again(0)
                                        : Weighing{Weighing::kSpread, 0, ByRank(wrong_once)};
  }

 private:
  static Weighing Again(int rotation) { return {Weighing::kComputeAgain, rotation}; }

  static std::vector<Suspect> ByRank(const std::map<uint64_t, Suspect>& by_worker) {
    std::vector<Suspect> suspects;
    suspects.reserve(by_worker.size());
    for (const auto& [worker, suspect] : by_worker) suspects.push_back(suspect);
    std::ranges::stable_sort(suspects, {}, &Suspect::rank);
    return suspects;
  }

  int ReplicaOf(int rank) const { return Position::OfRank(rank, layout_).data.index; }
  int64_t Count(int rotation) const {
    return std::ranges::count(trials_, rotation, &v1::Trial::rotation);
  }

  // A third replica is asked if there is one, and otherwise those that there are once more.
  std::optional<int> UntriedRotation() const {
    if (layout_.data() >= 3) return Count(2) == 0 ? std::optional(2) : std::nullopt;
    if (layout_.data() == 2) return Count(1) < 2 ? std::optional(1) : std::nullopt;
    return Count(0) < 3 ? std::optional(0) : std::nullopt;
  }

  bool Agree(const Answer& one, const Answer& other) const {
    const v1::LocalResult &a = *one.result, &b = *other.result;
    if (devices_alike_ || one.team == other.team)
      return a.sums() == b.sums() && (a.bits() == b.bits() || a.bits() == 0 || b.bits() == 0);
    if (!std::isfinite(a.squared_norm()) || !std::isfinite(b.squared_norm()))
      return std::isfinite(a.squared_norm()) == std::isfinite(b.squared_norm());
    return std::abs(a.squared_norm() - b.squared_norm()) <=
           kRounding * std::max(a.squared_norm(), b.squared_norm());
  }

  // Returns the one result that two workers got. Once nobody else can be asked, it may also be the
  // one that was got twice. Returns null if there is no such result, or more than one.
  const Answer* FindRight(const std::vector<Answer>& answers) const {
    std::vector<const Answer*> shared, repeated;
    for (const Answer& one : answers) {
      for (const Answer& other : answers) {
        if (&one == &other || !Agree(one, other)) continue;
        (one.by.worker != other.by.worker ? shared : repeated).push_back(&one);
      }
    }
    const std::vector<const Answer*>& best =
        !shared.empty() || UntriedRotation() ? shared : repeated;
    const auto agrees = [&](const Answer* one) { return Agree(*one, *best.front()); };
    return !best.empty() && std::ranges::all_of(best, agrees) ? best.front() : nullptr;
  }

  void Judge(int rank) {
    const std::vector<Answer>& answers = answers_[rank];
    if (std::ranges::all_of(answers, [&](const Answer& one) { return Agree(one, answers[0]); }))
      return;
    disputed_places_.insert(rank - ReplicaOf(rank) * layout_.tensor());
    if (const Answer* right = FindRight(answers)) {
      for (const Answer& one : answers) {
        if (!Agree(one, *right)) errors_.push_back(one.by);
      }
      last_is_right_ &= Agree(answers.back(), *right);
      return;
    }
    // Whatever is right, a worker was wrong each time that it had a new result for the same work.
    for (auto one = answers.begin(); one != answers.end(); ++one) {
      unsettled_.emplace(one->by.worker, one->by);
      const auto own = [&](const Answer& other) { return other.by.worker == one->by.worker; };
      const auto repeated = [&](const Answer& other) { return own(other) && Agree(*one, other); };
      if (std::any_of(answers.begin(), one, own) && std::none_of(answers.begin(), one, repeated))
        errors_.push_back(one->by);
    }
  }

  const Trials& trials_;
  const v1::ParallelSpec& layout_;
  std::vector<std::vector<Answer>> answers_;  // By the rank at home, and then by trial.
  bool devices_alike_ = true;

  std::vector<Suspect> errors_;            // One for each answer that is known to be wrong.
  std::map<uint64_t, Suspect> unsettled_;  // By worker, all that have a part in an open dispute.
  std::set<int> disputed_places_;          // Within a replica, as the ranks of the first one.
  bool last_is_right_ = true;
};

}  // namespace

Weighing Weigh(const Trials& trials, const v1::ParallelSpec& layout) {
  return Scales(trials, layout).Weigh();
}

}  // namespace lockstep
