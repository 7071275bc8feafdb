#include "coordinator/core/interventions.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "job/amendments.h"
#include "job/batch_order.h"
#include "job/external.h"
#include "job/job_spec.h"

namespace lockstep {
namespace {

constexpr std::string_view kCurrentScale = "loss_scale.current=";
constexpr int kMostWaiting = 64;

absl::Status CheckScale(double scale, const v1::JobSpec& spec) {
  const v1::LossScaleSpec& rules = spec.loss_scale();
  if (rules.policy() == v1::LossScaleSpec::POLICY_AUTO && spec.precision() != v1::PRECISION_FP16) {
    return BadInput(
        "loss_scale.current cannot be set: outside fp16, policy auto fixes the scale at 1. Set "
        "loss_scale.policy too.");
  }
  if (scale >= rules.min() && scale <= rules.max()) return absl::OkStatus();
  return BadInput("loss_scale.current is ", scale, ". Use a value from ", rules.min(), " to ",
                  rules.max(), ", or set loss_scale.min or max too.");
}

absl::Status CheckRollback(const v1::CommandRequest& request, int64_t earliest, int64_t head) {
  if (request.step() > head || request.step() < earliest) {
    return BadInput("cannot roll back to step ", request.step(), ": ",
                    request.step() > head ? "the run has not come so far"
                                          : "the run has no checkpoint that early",
                    ". Name a step from ", earliest, " to ", head, ".");
  }
  if (request.skip() >= 0 && request.skip() <= kLastBatch) return absl::OkStatus();
  return BadInput("--skip is ", request.skip(), ". Use a value from 0 to ", kLastBatch, ".");
}

}  // namespace

int64_t EarliestRollback(const v1::ResolvedJob& job, const v1::RunState& state,
                         const v1::CheckpointList& checkpoints) {
  if (!job.has_fork() && !state.totals().events().contains(v1::Event::KIND_CHECKPOINT_ADOPTED))
    return 0;
  return checkpoints.checkpoints().empty() ? state.head().decision().step()
                                           : checkpoints.checkpoints(0).step();
}

int64_t HeadAfterInterventions(const v1::RunState& state) {
  int64_t head = state.head().decision().step();
  for (const v1::Intervention& one : state.interventions()) {
    if (one.has_rollback_step()) head = std::min(head, one.rollback_step());
  }
  return head;
}

bool IsRevived(const v1::RunState& state, int64_t steps) {
  return std::ranges::any_of(state.interventions(), &v1::Intervention::has_rollback_step) ||
         (!state.interventions().empty() && state.head().decision().step() == steps);
}

absl::StatusOr<v1::Intervention> ParseIntervention(const v1::CommandRequest& request,
                                                   v1::ResolvedJob job, const v1::RunState& state,
                                                   const v1::CheckpointList& checkpoints) {
  if (state.interventions_size() >= kMostWaiting)
    return BadInput(kMostWaiting, " changes have yet to take effect. Start the run first.");
  const bool external = IsExternal(job.spec());
  if (external && request.kind() == v1::CommandRequest::KIND_ROLLBACK)
    return RefuseExternalCommand(request.kind());
  AddMissingGuard(*job.mutable_spec());
  for (const v1::Intervention& waiting : state.interventions())
    Amend(waiting.amendments(), job).IgnoreError();

  v1::Intervention intervention;
  int64_t last_step = HeadAfterInterventions(state);
  if (request.kind() == v1::CommandRequest::KIND_ROLLBACK) {
    RETURN_IF_ERROR(CheckRollback(request, EarliestRollback(job, state, checkpoints), last_step));
    intervention.set_rollback_step(last_step = request.step());
    intervention.set_skip(request.skip());
  }

  const bool halted = !external && state.finish().outcome() == v1::OUTCOME_DIVERGED &&
                      state.interventions().empty() && last_step < job.spec().steps();
  if (halted && !intervention.has_rollback_step()) {
    return BadInput(
        "the run diverged at step ", last_step,
        ", and only a rollback revives it. Use `lockstep rollback STEP --set KEY=VALUE`.");
  }

  std::vector<std::string> assignments;
  for (const std::string& one : request.assignments()) {
    if (!absl::StartsWithIgnoreCase(one, kCurrentScale)) {
      assignments.push_back(one);
    } else if (double scale = 0; absl::SimpleAtod(one.substr(kCurrentScale.size()), &scale)) {
      intervention.set_loss_scale(scale);
    } else {
      return BadInput(one.substr(0, 200), ": must be a number, such as 4096.");
    }
  }
  ASSIGN_OR_RETURN(*intervention.mutable_amendments(), ParseAmendments(job, assignments));
  RETURN_IF_ERROR(Amend(intervention.amendments(), job).status());
  if (intervention.has_loss_scale())
    RETURN_IF_ERROR(CheckScale(intervention.loss_scale(), job.spec()));
  if (state.external().has_program_clip_norm() &&
      std::ranges::count(intervention.amendments(), "optimizer.clip_norm", &v1::Amendment::key) >
          0) {
    return BadInput(
        "optimizer.clip_norm would have no effect, since the program passes its own limit to "
        "clip_grad_norm_. Change it there.");
  }
  if (!external && job.spec().steps() < last_step) {
    return BadInput("steps is ", job.spec().steps(), ", but the run has already done ", last_step,
                    ". Use more than that, or `lockstep stop`.");
  }
  return intervention;
}

}  // namespace lockstep
