#include "worker/parallel/executor.h"

#include <algorithm>

namespace lockstep {

Executor::Executor(Model model, const ModelState& state, int micro_batches, bool recompute,
                   MemoryPlan& plan)
    : model_(std::move(model)),
      state_(state),
      micro_batches_(micro_batches),
      ahead_(std::min(state.position().pipeline.size - 1 - state.position().pipeline.index,
                      micro_batches)),
      recompute_(recompute),
      in_flight_(std::min(ahead_ + 1, micro_batches), std::vector<Activations>(state.units())) {
  const auto add = [&](Tensor& tensor, TensorShape shape) {
    plan.Add(tensor, shape.dtype, shape.rows, shape.cols, Use::kActivations);
  };
  add(flow_, model_.boundary);
  if (!state.position().last_stage()) add(output_, model_.boundary);
  for (int unit = 0; unit < state.units(); ++unit) {
    const std::vector<TensorShape> shapes = model_.units[unit]->SavedShapes();
    for (std::vector<Activations>& micro : in_flight_) {
      if (state.table()[unit].kind != UnitLayout::kEmbedding) add(micro[unit].x, model_.boundary);
      std::vector<Tensor>& saved = Recomputes(unit) ? recomputed_ : micro[unit].saved;
      if (!saved.empty()) continue;
      saved.resize(shapes.size());
      for (size_t i = 0; i < shapes.size(); ++i) add(saved[i], shapes[i]);
    }
  }
}

// Each send is paired with a receive from the same neighbour, so neither waits for the other to go
// first.
void Executor::QueueStep(const Step& step, Hook before_reduction) {
  const auto input = [&](int micro) { return micro < micro_batches_ ? At(micro, 0).x : Tensor(); };
  step.replicas.BeginStep(step.groups);
  step.replicas.ZeroGradientsOnce();
  Exchange(step, -1, Tensor(), input(0));
  for (int micro = 0; micro < ahead_; ++micro) {
    Forward(step, micro);
    Exchange(step, 1, output_, Tensor());
    Exchange(step, -1, Tensor(), input(micro + 1));
  }
  for (int micro = 0; micro < micro_batches_; ++micro) {
    const bool more = micro + ahead_ < micro_batches_;
    if (more) Forward(step, micro + ahead_);
    Exchange(step, 1, more ? output_ : Tensor(), flow_);
    Backward(step, micro, before_reduction);
    Exchange(step, -1, flow_, input(micro + ahead_ + 1));
  }
}

void Executor::QueueEvaluation(const Step& step) const {
  step.replicas.BeginStep(step.groups);
  for (int micro = 0; micro < micro_batches_; ++micro) {
    Exchange(step, -1, Tensor(), At(micro, 0).x);
    Residual residual;
    for (int unit = 0; unit < state_.units(); ++unit) {
      step.replicas.FetchWeights(unit, unit + 1);
      residual = model_.units[unit]->Evaluate(PassOver(step, step.batches.At(micro), micro, unit),
                                              residual, OutputOf(micro, unit));
      residual = HandOn(step, micro, unit, residual);
    }
    Exchange(step, 1, output_, Tensor());
  }
}

Pass Executor::PassOver(const Step& step, const MicroBatch& batch, int micro, int unit) const {
  return {step.stream,
          *step.groups.tensor,
          batch,
          state_.Unit(Role::kWeights, unit),
          At(micro, unit).x,
          Recomputes(unit) ? recomputed_ : At(micro, unit).saved};
}

Residual Executor::RunUnitForward(const Step& step, int micro, int unit, Residual residual) {
  if (Recomputes(unit)) recomputed_for_ = {micro, unit};
  return model_.units[unit]->Forward(PassOver(step, step.batches.At(micro), micro, unit), residual,
                                     OutputOf(micro, unit));
}

// The sum cannot wait at the end of a stage. Nor can it under ZeRO-3 if it has a bias, whose buffer
// is refilled while the next unit runs.
Residual Executor::HandOn(const Step& step, int micro, int unit, Residual residual) const {
  const bool loses_bias = residual.bias && state_.TakesTurns(Role::kWeights, unit);
  if (!residual.x || (unit + 1 < state_.units() && !loses_bias)) return residual;
  step.stream.Run(residual.AddedTo(OutputOf(micro, unit)));
  return {};
}

void Executor::Forward(const Step& step, int micro) {
  Residual residual;
  for (int unit = 0; unit < state_.units(); ++unit) {
    step.replicas.FetchWeights(unit, unit + 1);
    residual = HandOn(step, micro, unit, RunUnitForward(step, micro, unit, residual));
  }
}

// A tied head adds to the embedding's gradient, and the embedding's turn comes last.
void Executor::Backward(const Step& step, int micro, Hook before_reduction) {
  for (int unit = state_.units() - 1; unit >= 0; --unit) {
    step.replicas.FetchWeights(unit, unit - 1);
    if (Recomputes(unit) && recomputed_for_ != std::pair(micro, unit))
      RunUnitForward(step, micro, unit, Residual());  // The first run completed its input.
    step.replicas.BeforeBackward(unit);
    const bool each_time = step.replicas.ReducesEachMicroBatch(unit);
    const op::Write write = micro == 0 || each_time ? op::Write::kSet : op::Write::kAdd;
    model_.units[unit]->Backward(PassOver(step, step.batches.At(micro), micro, unit),
                                 state_.Unit(Role::kGradients, unit), write, flow_);
    if (micro + 1 < micro_batches_ && !each_time) continue;
    before_reduction(unit, micro);
    step.replicas.Reduce(unit, micro == 0 || !each_time ? op::Write::kSet : op::Write::kAdd);
  }
}

void Executor::Exchange(const Step& step, int direction, Tensor send, Tensor receive) const {
  const Axis stages = state_.position().pipeline;
  const int peer = stages.index + direction;
  if (peer < 0 || peer >= stages.size || (!send && !receive)) return;
  const Group::Transfer out = {peer, send}, in = {peer, receive};
  step.groups.pipeline->SendReceive(step.stream, {&out, send ? 1U : 0U}, {&in, receive ? 1U : 0U});
}

}  // namespace lockstep
