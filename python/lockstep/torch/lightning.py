"""A precision plugin that gives Lightning Lockstep's scaler. docs/frameworks.md is the manual."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lockstep.torch.hosted import HostedScaler

try:
    import lightning.pytorch as pl
except ModuleNotFoundError as error:
    try:
        import pytorch_lightning as pl
    except ModuleNotFoundError:
        raise error from None

PRECISIONS = ("16-mixed", "bf16-mixed", "bf16-true", "32-true")

# Lightning keeps a plugin's state under the name of its class.
STOCK_STATE_KEYS = ("MixedPrecision", "MixedPrecisionPlugin")


class LockstepPrecision(pl.plugins.MixedPrecision):  # type: ignore[misc]
    """Goes in a Trainer's `plugins`, in place of its `precision`. The options are GradScaler's.

    The FSDP1 and XLA strategies themselves refuse every plugin but their own.
    """

    def __init__(self, precision: str, **options: Any) -> None:
        if precision not in PRECISIONS:
            raise ValueError(f"precision is {precision!r}. Use one of {', '.join(PRECISIONS)}.")
        scaler = HostedScaler(None, fp16=precision == "16-mixed", **options)
        # The base class takes a scaler only with fp16. The trainer supplies the real device.
        super().__init__("16-mixed", "cpu", scaler)
        self.precision = precision
        self._casts = pl.plugins.Precision()
        if precision == "bf16-true":
            self._casts = pl.plugins.HalfPrecision(precision)
        self._chosen_model = options.get("model")
        self._trainer: Any = None  # Set while it fits, validates, tests or predicts.
        self._has_gradients = False
        self._skipped = False

    def convert_module(self, module: torch.nn.Module) -> torch.nn.Module:
        """This is the first that a strategy asks of the plugin, once it has a model."""
        trainer = module.trainer
        if isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy):
            raise ValueError(
                "DeepSpeed steps the optimizer by itself, so Lockstep cannot decide its steps. "
                "Use DDPStrategy, or ModelParallelStrategy with FSDP2."
            )
        self._trainer = trainer
        self.device = trainer.strategy.root_device.type
        return self._casts.convert_module(module)

    def connect(
        self, model: torch.nn.Module, optimizers: list[Any], lr_schedulers: list[Any]
    ) -> tuple[torch.nn.Module, list[Any], list[Any]]:
        if self._trainer.state.fn == "fit" and optimizers:
            # An earlier fit() may have been interrupted halfway through a step.
            self.scaler.close()
            self._has_gradients = self._skipped = False
            watched = model if self._chosen_model is None else self._chosen_model
            self.scaler.adopt(watched, optimizers)
            # Lightning has no hook between a step and its schedulers but the model's own.
            loop = self._trainer.fit_loop.epoch_loop
            loop.update_lr_schedulers = functools.partial(self._update_schedulers, loop)
        return model, optimizers, lr_schedulers

    def teardown(self) -> None:
        if self._trainer is None:
            return
        vars(self._trainer.fit_loop.epoch_loop).pop("update_lr_schedulers", None)
        # To leave the run is to say that this rank has finished.
        if not self._trainer.interrupted:
            self.scaler.close()
        self._trainer = None

    def tensor_init_context(self) -> Any:
        return self._casts.tensor_init_context()

    def module_init_context(self) -> Any:
        return self._casts.module_init_context()

    def convert_input(self, data: Any) -> Any:
        return self._casts.convert_input(data)

    def forward_context(self) -> Any:
        mixed = self.precision.endswith("-mixed")
        return super().forward_context() if mixed else self._casts.forward_context()

    def pre_backward(self, tensor: torch.Tensor, module: Any) -> torch.Tensor:
        self._has_gradients = True
        return super().pre_backward(tensor, module)

    def optimizer_step(
        self, optimizer: Any, model: Any, closure: Callable[[], Any], **options: Any
    ) -> Any:
        loss = closure()
        self._skipped = False
        if model.automatic_optimization and not self._has_gradients:
            return loss  # Each training_step() since the last step has returned None.
        self._has_gradients = False
        # Unscaling takes a pass of its own, so it is left to the vote unless the program looks.
        if _looks_at_gradients(model):
            self.scaler.unscale_once(optimizer)
        self._after_closure(model, optimizer)
        self.scaler.step(optimizer, **options)
        self._skipped = not self.scaler.decision.applied
        self.scaler.update()
        return loss

    def clip_gradients(self, optimizer: Any, *arguments: Any, **options: Any) -> None:
        """The base class refuses fused optimizers, to which this scaler leaves no unscaling."""
        pl.plugins.Precision.clip_gradients(self, optimizer, *arguments, **options)

    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        self.scaler.clip_grad_norm_(self.main_params(optimizer), clip_val)

    def clip_grad_by_value(self, optimizer: Any, clip_val: float) -> None:
        wrapped = isinstance(optimizer, pl.core.optimizer.LightningOptimizer)
        own = optimizer.optimizer if wrapped else optimizer
        self.scaler.unscale_once(own)
        super().clip_grad_by_value(own, clip_val)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for key in STOCK_STATE_KEYS:
            if key in checkpoint:
                self.load_state_dict(checkpoint[key])

    def _update_schedulers(self, loop: Any, interval: str, **options: Any) -> None:
        if not (interval == "step" and self._skipped):
            type(loop).update_lr_schedulers(loop, interval, **options)


def _looks_at_gradients(model: Any) -> bool:
    """Returns whether the model or a callback has code between the backward pass and the step."""
    hooks = [
        (model, pl.LightningModule, "configure_gradient_clipping"),
        (model, pl.LightningModule, "on_before_optimizer_step"),
        *((one, pl.Callback, "on_before_optimizer_step") for one in model.trainer.callbacks),
    ]
    return any(
        getattr(getattr(owner, name), "__func__", None) is not getattr(base, name)
        for owner, base, name in hooks
    )
