#include "coordinator/core/effect_executor.h"

#include "base/status_macros.h"

namespace lockstep {

absl::Status ExecuteEffects(const Effects& effects, const EffectTargets& targets) {
  if (!effects.writes.empty()) RETURN_IF_ERROR(targets.record.Write(effects.writes));
  for (const Send& send : effects.sends) targets.workers.Deliver(send);
  for (const StreamId stream : effects.hang_ups) targets.workers.HangUp(stream);
  targets.reporter.Report(effects);
  if (effects.prune) targets.checkpoints.StartPrune(*effects.prune);
  for (const ManifestWrite& write : effects.manifests)
    targets.checkpoints.StartManifestWrite(write);
  for (const Inspection& inspection : effects.inspections)
    targets.checkpoints.StartInspection(inspection);
  return absl::OkStatus();
}

}  // namespace lockstep
