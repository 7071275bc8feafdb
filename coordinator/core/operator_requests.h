// What operators have asked for. The requests are stored, so that they outlast the coordinator.
#pragma once

#include <vector>

#include "proto/record.pb.h"

namespace lockstep {

struct OperatorRequests {
  explicit OperatorRequests(const v1::RunState& stored)
      : pause(stored.paused()),
        stop(stored.stop_wanted()),
        checkpoint(stored.checkpoint_wanted()),
        interventions(stored.interventions().begin(), stored.interventions().end()) {}

  void SaveTo(v1::RunState& state) const {
    state.set_paused(pause);
    state.set_stop_wanted(stop);
    state.set_checkpoint_wanted(checkpoint);
    state.mutable_interventions()->Assign(interventions.begin(), interventions.end());
  }

  bool pause;       // Stands until `lockstep resume`.
  bool stop;        // Stands until the run has ended, or until `lockstep resume`.
  bool checkpoint;  // Stands until the ranks have been ordered to write one.
  std::vector<v1::Intervention> interventions;  // Each stands until it has taken effect.
};

}  // namespace lockstep
