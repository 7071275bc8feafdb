#include "worker/parallel/executor.h"

#include <utility>

namespace lockstep {
namespace {

// What is queued on `to` from now on comes after what is on `from` now, and shares its failure.
void HandOver(Stream& from, Stream& to, Event& event) {
  from.Record(event);
  to.WaitFor(event);
  to.Fail(from.status());
}

}  // namespace

Executor::Executor(Model model, const ModelState& state, MemoryPlan& plan)
    : model_(std::move(model)),
      state_(state),
      boundaries_(state.units() + 1),
      saved_(state.units()) {
  const auto add = [&](Tensor& tensor, TensorShape shape) {
    plan.Add(tensor, shape.dtype, shape.rows, shape.cols);
  };
  add(flow_, model_.boundary);
  for (int unit = 0; unit < state.units(); ++unit) {
    if (unit > 0) add(boundaries_[unit], model_.boundary);
    const std::vector<TensorShape> shapes = model_.units[unit]->SavedShapes();
    saved_[unit].resize(shapes.size());
    for (size_t i = 0; i < shapes.size(); ++i) add(saved_[unit][i], shapes[i]);
  }
}

void Executor::QueueStep(const Batches& batches, const Groups& groups, const Lanes& lanes,
                         absl::FunctionRef<void(int)> before_reduction) const {
  Stream& compute = *lanes.compute;
  state_.Zero(Role::kGradients, compute);
  for (int micro = 0; micro < batches.micro_batches(); ++micro) {
    const MicroBatch batch = batches.At(micro);
    const auto pass = [&](int unit) {
      return Pass{compute,           *groups.tensor, batch, state_.Unit(Role::kWeights, unit),
                  boundaries_[unit], saved_[unit]};
    };
    for (int unit = 0; unit < state_.units(); ++unit)
      model_.units[unit]->Forward(pass(unit), boundaries_[unit + 1]);

    // A tied head adds to the embedding's gradient, and the embedding's turn comes last.
    for (int unit = state_.units() - 1; unit >= 0; --unit) {
      model_.units[unit]->Backward(pass(unit), state_.Unit(Role::kGradients, unit), flow_);
      if (micro + 1 < batches.micro_batches()) continue;
      before_reduction(unit);
      HandOver(compute, *lanes.reduce, *lanes.handover);
      groups.data->AllReduce(*lanes.reduce, state_.Flat(Role::kGradients, unit));
    }
  }
}

void Executor::JoinReductions(const Lanes& lanes) {
  HandOver(*lanes.reduce, *lanes.compute, *lanes.handover);
}

}  // namespace lockstep
