#include "coordinator/core/run_status.h"

#include "job/job_spec.h"
#include "job/layout.h"
#include "job/protocol.h"

namespace lockstep {

v1::RunStatus StoredStatus(const std::string& run_id, const v1::JobSpec& spec,
                           const v1::RunState& state) {
  v1::RunStatus status;
  status.set_run_id(run_id);
  status.set_workload(spec.workload());
  status.set_steps(spec.steps());
  status.set_position((IsExternal(spec) ? state.head() : state.cursor().at()).decision().step());
  *status.mutable_head() = state.head();
  if (state.has_validation()) *status.mutable_validation() = state.validation();
  *status.mutable_totals() = state.totals();
  status.set_workers_needed(WorldSize(spec.parallel()));
  status.set_full_data(spec.parallel().data());
  status.set_data(ReplicasOrAll(spec.parallel(), state.shrunk_to()));
  status.set_detail(state.has_finish() ? state.finish().message() : state.last_loss().message());
  *status.mutable_readings() = state.readings();
  status.set_interventions(state.interventions_size());
  status.set_clip_norm(state.external().has_program_clip_norm()
                           ? state.external().program_clip_norm()
                           : spec.optimizer().clip_norm());
  status.set_undecided(!state.has_finish() && !state.guard().undecided().empty());
  if (status.undecided()) status.set_detail(state.guard().undecided());
  if (!state.has_finish()) {
    status.set_state(v1::STATE_NOT_RUNNING);
  } else if (state.finish().outcome() == v1::OUTCOME_DONE) {
    status.set_state(state.head().decision().step() < spec.steps() ? v1::STATE_STOPPED
                                                                   : v1::STATE_DONE);
  } else {
    status.set_state(state.finish().outcome() == v1::OUTCOME_DIVERGED ? v1::STATE_DIVERGED
                                                                      : v1::STATE_FAILED);
  }
  return status;
}

void AddRankStatuses(const Membership& members, const GenerationState& generation, RunPhase phase,
                     absl::Time now, v1::RunStatus& status) {
  for (const Member* holder : members.holders()) {
    v1::RankStatus& rank = *status.add_ranks();
    rank.set_rank(*holder->rank);
    rank.set_host(holder->identity.host());
    rank.set_node(holder->identity.node());
    rank.set_release(ReleaseOf(holder->identity.version()));
    rank.set_pid(holder->identity.pid());
    rank.set_connected(holder->stream.has_value());
    rank.set_awaited(generation.AnyHasAnswered(phase) &&
                     !generation.HasAnswered(*holder->rank, phase));
    *rank.mutable_progress() = holder->progress;
    rank.set_silent_seconds(absl::ToDoubleSeconds(now - holder->last_heard));
    rank.set_compute_seconds(holder->compute_seconds);
  }
}

}  // namespace lockstep
