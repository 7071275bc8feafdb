// Carries out the core's effects in the one order that is safe. The daemon, the simulation and the
// unit tests all call ExecuteEffects(), each with its own implementations of these interfaces.
#pragma once

#include "absl/status/status.h"
#include "coordinator/core/effects.h"

namespace lockstep {

class RecordWriter {
 public:
  virtual ~RecordWriter() = default;

  // Stores all of `writes` or none. If it returns OK, they survive a crash.
  virtual absl::Status Write(const Writes& writes) = 0;
};

// Neither call waits for a worker, and both ignore a stream that has closed.
class WorkerTransport {
 public:
  virtual ~WorkerTransport() = default;

  virtual void Deliver(const Send& send) = 0;
  virtual void HangUp(StreamId stream) = 0;
};

// Shows people what has happened, in the log and the metrics.
class Reporter {
 public:
  virtual ~Reporter() = default;

  // Called once the writes of `effects` are stored and its messages are sent.
  virtual void Report(const Effects& effects) = 0;
};

// The calls only start the work, since shared storage may be slower than a step.
class CheckpointFolders {
 public:
  virtual ~CheckpointFolders() = default;

  virtual void StartPrune(const Prune& prune) = 0;
  virtual void StartManifestWrite(const ManifestWrite& write) = 0;
  virtual void StartInspection(const Inspection& inspection) = 0;
};

// For an external run, whose effects never ask for such work.
class NoCheckpointFolders final : public CheckpointFolders {
 public:
  void StartPrune(const Prune&) override {}
  void StartManifestWrite(const ManifestWrite&) override {}
  void StartInspection(const Inspection&) override {}
};

struct EffectTargets {
  RecordWriter& record;
  WorkerTransport& workers;
  Reporter& reporter;
  CheckpointFolders& checkpoints;
};

// Stores the writes, and only then does the rest. So no worker acts on a decision that a crash
// could lose, and no checkpoint is deleted while the record still lists it.
//
// If the write fails, nothing else is done. The Run is then ahead of its record, and the caller
// must not use it again.
absl::Status ExecuteEffects(const Effects& effects, const EffectTargets& targets);

}  // namespace lockstep
