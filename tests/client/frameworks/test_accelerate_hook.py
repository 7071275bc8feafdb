import dataclasses
import math

import pytest
import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.utils import GradScalerKwargs

from lockstep.torch.accelerate import attach
from tests.client.frameworks.by_accelerate import forget_state, new_accelerator
from tests.client.frameworks.training import Model, Training
from tests.harness import Run


@pytest.fixture(autouse=True)
def _fresh_state():
    yield
    forget_state()


def losses_of(model, training):
    for row in training.rows()[::2]:
        yield model(**torch.utils.data.default_collate([row]))["loss"]


def prepare_one(accelerator):
    model = Model()
    return accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))


def train_with_two_optimizers(training):
    accelerator, model = new_accelerator(), Model()
    if training.hook is not None:
        attach(accelerator, **training.options())
    shift, *others = model.parameters()
    optimizers = torch.optim.SGD([shift], lr=0.1), torch.optim.SGD(others, lr=0.2)
    model, *optimizers = accelerator.prepare(model, *optimizers)
    for loss in losses_of(model, training):
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), training.max_norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    if training.hook is not None:
        accelerator.scaler.close()
    return model.state_dict()


def test_optimizers_that_share_a_loss_share_a_step_and_its_verdict(tmp_path):
    weights = train_with_two_optimizers(Training(tmp_path, overflows=(2,), hook={}))
    reference = train_with_two_optimizers(Training(tmp_path, steps=(1, 3, 4)))
    torch.testing.assert_close(weights, reference, rtol=0, atol=1e-6)
    assert [row["applied"] for row in Run(tmp_path / "run").history()] == [True, False, True, True]


@pytest.mark.filterwarnings("error::UserWarning")
def test_optimizers_that_take_turns_have_each_their_own_step_and_norm(tmp_path):
    accelerator = new_accelerator("fp32")
    scaler = attach(accelerator, run_dir=tmp_path)
    models = [accelerator.prepare_model(torch.nn.Linear(4, 4)) for _ in range(2)]
    optimizers = [
        accelerator.prepare_optimizer(torch.optim.SGD(model.parameters(), lr=0.1))
        for model in models
    ]
    norms = []
    for turn in range(5):
        # As in a GAN, the second turn leaves gradients in the model of the first.
        optimizers[turn % 2].zero_grad()
        made = models[1](torch.ones(4))
        loss = models[0](made if turn % 2 else made.detach()).square().mean()
        scaler.report(loss)
        accelerator.backward(loss * (math.inf if turn == 4 else 1))
        gradients = [parameter.grad for parameter in models[turn % 2].parameters()]
        norms.append(torch.nn.utils.get_total_norm(gradients).item())
        optimizers[turn % 2].step()
    scaler.close()

    rows = Run(tmp_path).history()
    assert [row["grad_norm"] for row in rows[:4]] == pytest.approx(norms[:4], 1e-5)
    assert {origin["tensor"] for origin in rows[4]["origins"]} == {"0.weight", "0.bias"}


def test_clipping_by_value_sees_unscaled_gradients_and_hides_no_overflow(tmp_path):
    def train(training):
        accelerator = new_accelerator()
        if training.hook is not None:
            attach(accelerator, **training.options())
        model, optimizer = prepare_one(accelerator)
        for loss in losses_of(model, training):
            accelerator.backward(loss)
            for parameter in model.parameters():
                accelerator.clip_grad_value_(parameter, 0.01)
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    hooked = Training(tmp_path, overflows=(2,), hook={"init_scale": 64})
    reference = dataclasses.replace(hooked, steps=(1, 3, 4), hook=None)
    torch.testing.assert_close(train(hooked), train(reference), rtol=0, atol=1e-6)


def test_grad_scaler_kwargs_hold_unless_the_hook_names_them(tmp_path):
    handler = GradScalerKwargs(init_scale=8, growth_interval=5)
    accelerator = new_accelerator("fp16", kwargs_handlers=[handler])
    scaler = attach(accelerator, run_dir=tmp_path, growth_interval=7)
    assert (scaler.get_scale(), scaler.get_growth_interval()) == (8, 7)


@pytest.mark.parametrize(
    ("kind", "name"), [("DEEPSPEED", "DeepSpeed"), ("MEGATRON_LM", "Megatron-LM"), ("XLA", "XLA")]
)
def test_an_engine_that_steps_by_itself_is_refused(tmp_path, kind, name):
    accelerator = new_accelerator()
    accelerator.state.distributed_type = DistributedType[kind]
    with pytest.raises(ValueError, match=f"{name} steps the optimizer by itself"):
        attach(accelerator, run_dir=tmp_path)


def test_fsdp1_is_refused(tmp_path):
    accelerator = new_accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=1))
    with pytest.raises(ValueError, match="FSDP1"):
        attach(accelerator, run_dir=tmp_path)


def test_attaching_late_or_twice_is_refused(tmp_path):
    accelerator = new_accelerator()
    prepare_one(accelerator)
    with pytest.raises(ValueError, match=r"Call attach\(\) before prepare"):
        attach(accelerator, run_dir=tmp_path)
    attach(accelerator := new_accelerator(), run_dir=tmp_path)
    with pytest.raises(ValueError, match=r"Call attach\(\) once"):
        attach(accelerator, run_dir=tmp_path)


def test_an_optimizer_that_would_go_around_the_vote_is_refused(tmp_path):
    attach(accelerator := new_accelerator(), run_dir=tmp_path)
    model = accelerator.prepare(Model())
    with pytest.raises(ValueError, match="Pass the optimizer to prepare"):
        accelerator.backward(next(losses_of(model, Training(tmp_path))))
    with pytest.raises(ValueError, match="LBFGS"):
        accelerator.prepare(torch.optim.LBFGS(model.parameters()))

    attach(accelerator := new_accelerator(), run_dir=tmp_path)
    with pytest.raises(ValueError, match="without a closure"):
        prepare_one(accelerator)[1].step(lambda: 0)
    accelerator.has_lomo_optimizer = True
    with pytest.raises(ValueError, match="LOMO"):
        prepare_one(accelerator)


def test_clipping_while_gradients_accumulate_is_refused(tmp_path):
    attach(accelerator := new_accelerator(gradient_accumulation_steps=2), run_dir=tmp_path)
    model, _ = prepare_one(accelerator)
    with accelerator.accumulate(model):
        for clip in (accelerator.clip_grad_norm_, accelerator.clip_grad_value_):
            with pytest.raises(ValueError, match=r"if accelerator\.sync_gradients"):
                clip(model.parameters(), 1.0)
