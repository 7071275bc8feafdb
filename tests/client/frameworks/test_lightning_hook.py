import dataclasses

import lightning.pytorch as pl
import pytest
import torch

from lockstep.torch.lightning import LockstepPrecision
from tests.client.frameworks import by_accelerate
from tests.client.frameworks.by_lightning import QUIETLY, Module, NormLogger, new_trainer, train
from tests.client.frameworks.launching import python
from tests.client.frameworks.skip_and_resume import assert_same_weights
from tests.client.frameworks.training import Training
from tests.harness import Run


def with_and_without_a_skip(folder, precision, **changes):
    hooked = Training(folder, precision, overflows=(2,), hook={}, **changes)
    return hooked, dataclasses.replace(hooked, steps=(1, 3, 4), halvings=(1,), hook=None)


def applied_in(folder):
    return [row["applied"] for row in Run(folder / "run").history()]


def test_fp16_clips_for_a_fused_optimizer(tmp_path):
    hooked, stock = with_and_without_a_skip(tmp_path, "fp16")
    assert_same_weights(train(hooked, fused=True), by_accelerate.train(stock))


@pytest.mark.parametrize("precision", ["fp16", "bf16-true"])
def test_a_run_that_does_not_clip_skips_too(tmp_path, precision):
    hooked, stock = with_and_without_a_skip(tmp_path, precision, max_norm=None)
    assert_same_weights(train(hooked), train(stock))


def test_a_callback_sees_unscaled_gradients(tmp_path):
    logger = NormLogger()
    train(Training(tmp_path, "fp16", hook={}), [logger])
    assert logger.norms == pytest.approx(train(Training(tmp_path, "fp16")).norms, 1e-6)


def test_clipping_by_value_sees_unscaled_gradients_and_hides_no_overflow(tmp_path):
    runs = with_and_without_a_skip(tmp_path, "fp16", max_norm=0.01)
    assert_same_weights(*(train(one, gradient_clip_algorithm="value") for one in runs))


def test_a_scheduler_of_epochs_advances_after_a_skipped_last_step(tmp_path):
    class ByEpoch(Module):
        def configure_optimizers(self):
            optimizer, scheduler = self.outcome.optimizer_for(self.net, fused=False)
            return [optimizer], [scheduler]

    training = Training(tmp_path, steps=(1, 2), overflows=(2,), hook={})
    new_trainer(training, max_steps=4).fit(module := ByEpoch(training))
    assert module.outcome.rates == pytest.approx([0.01, 0.009])


def test_a_training_step_may_return_none(tmp_path):
    class Choosy(Module):
        def training_step(self, batch, index):
            return None if index in (2, 3, 5) else super().training_step(batch, index)

    def fit(training):
        new_trainer(training).fit(module := Choosy(training))
        return module.outcome

    assert_same_weights(fit(Training(tmp_path, hook={})), fit(Training(tmp_path)))
    assert applied_in(tmp_path) == [True] * 3


class Manual(Module):
    def __init__(self, training):
        super().__init__(training)
        self.automatic_optimization = False

    def configure_optimizers(self):
        shift, *others = self.net.parameters()
        return torch.optim.SGD(others, lr=0.2), torch.optim.SGD([shift], lr=0.1)

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        if index % 2:
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()


def test_two_optimizers_in_a_manual_loop_share_a_step_and_its_verdict(tmp_path):
    def fit(training):
        module = Manual(training)
        new_trainer(training, accumulate_grad_batches=1, max_steps=-1, max_epochs=1).fit(module)
        return module.outcome

    assert_same_weights(*map(fit, with_and_without_a_skip(tmp_path, "bf16", max_norm=None)))
    assert applied_in(tmp_path) == [True, False, True, True]


def test_a_second_fit_goes_on_with_the_record(tmp_path):
    training = Training(tmp_path, overflows=(2,), hook={})
    trainer, module = new_trainer(training, max_steps=-1, max_epochs=1), Module(training)
    trainer.fit(module)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module)
    assert applied_in(tmp_path) == [True, False, True, True] * 2


def test_ranks_that_lightning_spawns_take_the_plugin_along(tmp_path, monkeypatch):
    training = Training(tmp_path, hook={})
    trainer = new_trainer(training, strategy="ddp_spawn", devices=2)
    # The rows are made for two ranks, and only then is the variable taken back.
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", "2")
        module = Module(dataclasses.replace(training, overflows=(2,)))
    trainer.fit(module)
    rows = Run(tmp_path / "run").history()
    assert [row["applied"] for row in rows] == [True, False, True, True]
    assert rows[1]["origins"] == [{"rank": 1, "tensor": "net.shift"}]


def test_pytorch_lightning_serves_where_lightning_is_missing(tmp_path):
    python(
        "-c",
        f"""
import sys; sys.modules["lightning"] = None
import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel
from lockstep.torch.lightning import LockstepPrecision
plugin = LockstepPrecision("bf16-mixed", run_dir={str(tmp_path / "run")!r})
pl.Trainer(plugins=[plugin], max_steps=2, **{QUIETLY}).fit(BoringModel())
""",
    )
    assert applied_in(tmp_path) == [True, True]


def test_fsdp1_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"FSDP strategy.*LockstepPrecision"):
        pl.strategies.FSDPStrategy(precision_plugin=LockstepPrecision("16-mixed", run_dir=tmp_path))


def test_deepspeed_is_refused(tmp_path):
    class WithoutTheLibrary(pl.strategies.DeepSpeedStrategy):
        def __init__(self):
            pass

    training = Training(tmp_path, hook={})
    module = Module(training)
    module.trainer = new_trainer(training)
    plugin = module.trainer.precision_plugin
    module.trainer._accelerator_connector.strategy = WithoutTheLibrary()
    with pytest.raises(ValueError, match="DeepSpeed steps the optimizer by itself"):
        plugin.convert_module(module)


def test_a_precision_that_cannot_be_unscaled_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Use one of 16-mixed"):
        LockstepPrecision("16-true", run_dir=tmp_path)
