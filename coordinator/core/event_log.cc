#include "coordinator/core/event_log.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "coordinator/core/decide.h"
#include "coordinator/core/names.h"
#include "coordinator/core/probes.h"
#include "coordinator/core/totals.h"

namespace lockstep {
namespace {

std::string DescribeMismatch(const v1::JobSpec& spec, const ReplayMismatched& mismatch) {
  const bool nondeterministic = spec.has_deterministic() && !spec.deterministic();
  return absl::StrCat(
      "step ", mismatch.step, " did not repeat its recorded loss and norm, as is usual ",
      nondeterministic ? "with deterministic: false" : "on other hardware or in another layout",
      ". Steps ", mismatch.step, " to ", mismatch.last_superseded,
      " are superseded, and computed anew with the newest loss scale and job.");
}

v1::Source SourceOf(const v1::Membership& generation) {
  if (generation.has_healing()) return v1::SOURCE_PEER;
  return generation.loaded().step() > 0 ? v1::SOURCE_CHECKPOINT : v1::SOURCE_INITIAL;
}

std::string DescribeSource(const v1::Membership& generation) {
  if (SourceOf(generation) == v1::SOURCE_INITIAL) return "from the initial weights";
  if (SourceOf(generation) == v1::SOURCE_CHECKPOINT)
    return absl::StrCat("from the checkpoint of step ", generation.loaded().step());
  const auto& transfers = generation.healing().transfers();
  if (transfers.empty()) return "from their own memory";
  return absl::StrCat(
      "rank ", transfers[0].receiver(), " healed from rank ", transfers[0].source(),
      transfers.size() > 1 ? absl::StrCat(" and ", transfers.size() - 1, " more from others") : "");
}

}  // namespace

EventLog::EventLog(const v1::JobSpec& spec, const RunClock& clock, const Membership& members,
                   const StepLog& steps, const v1::RunState& stored)
    : spec_(spec), clock_(clock), members_(members), steps_(steps), shrunk_to_(stored.shrunk_to()) {
  CopyEventTotals(stored.totals(), totals_);
  if (stored.has_last_loss()) last_loss_ = stored.last_loss();
}

void EventLog::SaveTo(v1::RunState& state) const {
  CopyEventTotals(totals_, *state.mutable_totals());
  state.set_shrunk_to(shrunk_to_);
  if (last_loss_) *state.mutable_last_loss() = *last_loss_;
}

void EventLog::MoveTo(Effects& effects) {
  effects.writes.events = std::exchange(events_, {});
  effects.notices = std::exchange(notices_, {});
}

v1::Event& EventLog::Add(v1::Event::Kind kind, std::string_view message, v1::Cause cause) {
  v1::Event& event = events_.emplace_back(CountedEvent(kind, message, clock_.wall_time(), totals_));
  event.set_cause(cause);
  event.set_generation(members_.generation());
  event.set_step(steps_.head().decision().step());
  return event;
}

void EventLog::AddWorkerLost(const Member& member, v1::Cause cause, const std::string& how) {
  std::string message = absl::StrCat(member.Name(), " ", how);
  if (member.rank && cause != v1::CAUSE_DRAIN && member.progress.phase() != v1::PHASE_JOINING) {
    absl::StrAppend(&message, ", last seen ", NameOf(member.progress.phase()), " at step ",
                    member.progress.step());
  }
  v1::Event& event = Add(v1::Event::KIND_LOSS, message, cause);
  *event.mutable_worker() = member.identity;
  if (!member.rank) return;
  event.set_rank(*member.rank);
  last_loss_ = event;
}

void EventLog::AddRanksReady(const std::string& device, v1::Cause cause) {
  last_loss_.reset();
  const int workers = members_.world_size();
  const std::string ready =
      absl::StrCat(workers, workers == 1 ? " worker" : " workers", " ready on ", device);
  const v1::Membership& generation = members_.stored();
  const bool plain_resize =
      cause == v1::CAUSE_RESIZE && (generation.has_healing() || steps_.steps_ever_decided() == 0);
  if (cause == v1::CAUSE_NONE) {
    Add(v1::Event::KIND_START, ready);
  } else if (!plain_resize) {
    v1::Event& event = AddRecovery(cause, SourceOf(generation),
                                   absl::StrCat(ready, ", ", DescribeSource(generation)));
    if (!generation.why_not_healed().empty()) {
      absl::StrAppend(event.mutable_message(), ". No heal from a peer, since ",
                      generation.why_not_healed(), ".");
    }
  }
  AddResize();
}

// A heal in the middle of a catch-up adds no step to those that the recovery before it counted.
v1::Event& EventLog::AddRecovery(v1::Cause cause, v1::Source source, const std::string& how) {
  ++(*totals_.mutable_recoveries())[cause];
  const int64_t steps_to_redo = source == v1::SOURCE_PEER ? 0 : steps_.updates_behind();
  const std::string message = absl::StrFormat(
      "going on after %s: %s, with %d steps to redo. The loss scale %s %.10g", NameOf(cause), how,
      steps_to_redo, cause == v1::CAUSE_ROLLBACK ? "is" : "stays at",
      steps_.head().scaler().scale());
  v1::Event& event = Add(v1::Event::KIND_RECOVERY, message, cause);
  event.set_source(source);
  event.set_steps_redone(steps_to_redo);
  return event;
}

void EventLog::AddResize() {
  const int before = last_replicas();
  const int now = members_.layout().data();
  shrunk_to_ = now < spec_.parallel().data() ? now : 0;
  if (now == before) return;
  const bool to_replay = steps_.catching_up() && now == steps_.best_replicas();
  Add(v1::Event::KIND_RESIZE,
      absl::StrCat(now < before ? "shrank" : "grew", " from ", before, " to ", now, " replicas",
                   to_replay ? ", to redo steps that had as many" : "",
                   ". The global batch stays at ", spec_.batch().global()))
      .set_data(now);
}

void EventLog::AddVerdict(const Verdict& verdict) {
  if (const auto* mismatch = std::get_if<ReplayMismatched>(&verdict)) {
    Add(v1::Event::KIND_MISMATCH, DescribeMismatch(spec_, *mismatch)).set_step(mismatch->step);
  } else if (const auto* validated = std::get_if<Validated>(&verdict)) {
    const v1::Validation& validation = validated->validation;
    std::string message =
        absl::StrFormat("validation loss %.4f after step %d, over %d tokens", validation.loss(),
                        validation.step(), validation.tokens());
    for (const v1::SourceValidation& source : validation.sources())
      absl::StrAppendFormat(&message, "; %s %.4f", source.name(), source.loss());
    Add(v1::Event::KIND_VALIDATION, message);
    if (validation.tokens() == 0)
      AddNotice("those batches of data.validation have no supervised token");
  } else if (std::holds_alternative<StepReplayed>(verdict) && !steps_.catching_up()) {
    Add(v1::Event::KIND_CAUGHT_UP,
        absl::StrCat(
            "caught up with step ", steps_.head().decision().step(),
            ", and every vote matched the record",
            steps_.rounded() ? " but for the rounding of another number of replicas" : ""));
  }
}

void EventLog::AddFinding(const Finding& finding, int64_t step) {
  if (finding.diagnosis == v1::DIAGNOSIS_NONE) return AddNotice(finding.message);
  ++(*totals_.mutable_diagnoses())[finding.diagnosis];
  v1::Event& event = Add(v1::Event::KIND_DIAGNOSIS, finding.message);
  event.set_step(step);
  event.set_diagnosis(finding.diagnosis);
  if (finding.rank) event.set_rank(*finding.rank);
}

void EventLog::AddRollback(std::string_view by_whom, int64_t last_superseded,
                           const v1::BatchRange& passed_over) {
  const int64_t step = steps_.head().decision().step();
  std::string message = absl::StrCat(by_whom, " rolled the run back to step ", step, ".");
  if (last_superseded == step + 1) absl::StrAppend(&message, " Step ", step + 1, " is superseded.");
  if (last_superseded > step + 1)
    absl::StrAppend(&message, " Steps ", step + 1, " to ", last_superseded, " are superseded.");
  const bool passes = passed_over.last() > 0;
  if (passes && passed_over.first() == passed_over.last()) {
    absl::StrAppend(&message, " Batch ", passed_over.last(), " is passed over.");
  } else if (passes) {
    absl::StrAppend(&message, " Batches ", passed_over.first(), " to ", passed_over.last(),
                    " are passed over.");
  }
  v1::Event& event = Add(v1::Event::KIND_ROLLBACK, message);
  event.set_last_superseded(last_superseded);
  if (passes) *event.mutable_passed_over() = passed_over;
}

void EventLog::AdviseOnSkip(const v1::Decision& decision) {
  if (decision.reason() != v1::SKIP_REASON_NONFINITE_LOSS ||
      spec_.precision() != v1::PRECISION_FP16 || std::exchange(suggested_bf16_, true))
    return;
  const std::string unit = FirstOverflowedUnit(steps_.head());
  AddNotice(
      absl::StrCat("the forward pass of step ", decision.step(),
                   " overflowed, which no loss scale cures. If it goes on, try precision bf16.",
                   unit.empty() ? "" : " The first unit to overflow was " + unit + "."));
}

}  // namespace lockstep
