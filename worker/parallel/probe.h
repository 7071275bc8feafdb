// The probe: a look at what passes between a rank's units in one step. It changes no bit.
#pragma once

#include <cstdint>

#include "proto/control.pb.h"
#include "worker/state/model_state.h"

namespace lockstep {

class StepProbe {
 public:
  // What is measured of each unit, over all micro-batches.
  enum Subject : uint8_t {
    kOutput,  // For the head, that is the logits.
    kOutputGradient,
    kWeightGradients,  // Before any reduction.
    // Only of a stage's first unit, so that the checksum covers what it sends to the stage before.
    kInputGradient,
    kSubjects,
  };

  StepProbe(const ModelState& state, MemoryPlan& plan);

  // Call this before the step's first pass.
  void QueueReset(Stream& stream) const;
  Tensor TotalsOf(int unit, Subject subject) const { return totals_.Rows(Row(unit, subject), 1); }
  void QueueMeasure(int unit, Subject subject, Tensor values, Stream& stream) const {
    stream.Run(op::Measure{values, TotalsOf(unit, subject)});
  }
  void QueueWeightGradients(int unit, Stream& stream) const;
  // Call this after the last pass. AddTo() may be called once the stream has finished this.
  void QueueDownload(Stream& stream) const { stream.Run(op::Copy{totals_, host_totals_}); }

  // Adds the units, and the checksum of all that was measured.
  void AddTo(v1::Vote& vote) const;

 private:
  static int64_t Row(int unit, Subject subject) { return int64_t{unit} * kSubjects + subject; }
  double Total(int unit, Subject subject, op::Measure::Total total) const {
    return HostValues<double>(host_totals_.Rows(Row(unit, subject), 1))[total];
  }
  float Largest(int unit, Subject subject) const;

  const ModelState& state_;
  Tensor totals_, host_totals_;
};

}  // namespace lockstep
