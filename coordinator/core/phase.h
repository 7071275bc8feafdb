// The phases of a run, and the reasons for which a run starts no further step.
#pragma once

#include <cstdint>

namespace lockstep {

// A run is in exactly one phase, and only the Become...() functions of Run change it.
//
//   kWaitingForWorkers --> kLoading --> kIdle <--> kStepping
//           ^                 |           |            |
//           +-----------------+-----------+------------+   a failure, a drain or a resize
//
// Every phase may lead to kEnded. v1::Phase is something else: what one worker is busy with.
enum class RunPhase : uint8_t {
  // No generation exists, because too few workers are connected to hold every rank, or the last
  // one's have yet to say what they hold. Those may write a rescue checkpoint meanwhile.
  kWaitingForWorkers,
  // Every rank has been assigned. The ranks connect to each other, and heal or load their state.
  kLoading,
  // The ranks have the run's state, and no round is open. A run stays here while it has a Hold.
  kIdle,
  // A round is open: the ranks have an order to compute, and the coordinator collects their votes.
  kStepping,
  // The run has an outcome. The coordinator stays only to tell the workers.
  kEnded,
};

// Why the run opens no further round. A hold never interrupts the round that is open. Once that
// round is settled, the ranks stay idle, and but for the last two they write a checkpoint.
enum class Hold : uint8_t {
  kNone,
  kAllStepsDone,
  kDrain,  // A holder or the coordinator was signalled to stop.
  kStopRequested,
  kPauseRequested,
  kRolledBack,    // The state that a rollback has returned to is in no checkpoint yet.
  kIntervention,  // `lockstep set` or `lockstep rollback` waits for the end of a step.
  kResize,        // The next step is to have another number of replicas.
};

}  // namespace lockstep
