"""Puts Lockstep's scaler into an Accelerator. docs/frameworks.md is the manual."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import SCALER_NAME

from lockstep.torch.hosted import HostedScaler
from lockstep.torch.scaler import GradScaler

# Each of these scales, clips and steps in an engine of its own.
ENGINES = {
    DistributedType.DEEPSPEED: "DeepSpeed",
    DistributedType.MEGATRON_LM: "Megatron-LM",
    DistributedType.XLA: "XLA",
}


def attach(accelerator: Accelerator, **options: Any) -> GradScaler:
    """Makes the ranks vote on each step, and returns the scaler. Call it before prepare().

    The options are GradScaler's, and outrank those of a GradScalerKwargs.
    """
    _refuse_unfit(accelerator)
    fp16 = accelerator.mixed_precision == "fp16"
    if fp16 and accelerator.scaler_handler is not None:
        options = accelerator.scaler_handler.to_kwargs() | options
    scaler = HostedScaler(accelerator.device.type, fp16=fp16, **options)
    hooks = _Hooks(accelerator, scaler, options.get("model"))

    accelerator.scaler = scaler
    if fp16:
        # On a CPU, Accelerate takes "fp16" and then computes in fp32.
        accelerator.native_amp = True
    accelerator.prepare = hooks.prepare
    accelerator.backward = hooks.backward
    accelerator.unscale_gradients = hooks.unscale_gradients
    accelerator.clip_grad_norm_ = hooks.clip_grad_norm_
    accelerator.load_state = hooks.load_state
    return scaler


def _refuse_unfit(accelerator: Accelerator) -> None:
    if engine := ENGINES.get(accelerator.distributed_type):
        raise ValueError(
            f"{engine} steps the optimizer by itself, so Lockstep cannot decide its steps. Use "
            "DDP or FSDP2."
        )
    if accelerator.distributed_type == DistributedType.FSDP and not accelerator.is_fsdp2:
        raise ValueError(
            "FSDP1's shards look like whole tensors, so the gradient norm would be wrong. Set the "
            "FSDP version to 2."
        )
    if isinstance(accelerator.scaler, GradScaler):
        raise ValueError("this accelerator has Lockstep's scaler already. Call attach() once.")
    if accelerator._optimizers or accelerator._models:
        raise ValueError(
            "this accelerator has prepared a model or an optimizer without Lockstep's scaler. "
            "Call attach() before prepare(), and before a Trainer trains or evaluates."
        )


def _unwrapped(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


class _Hooks:
    """The methods that stand in for one accelerator's own."""

    def __init__(
        self, accelerator: Accelerator, scaler: HostedScaler, model: torch.nn.Module | None
    ) -> None:
        self._accelerator = accelerator
        self._scaler = scaler
        self._chosen_model = model
        self._prepare = accelerator.prepare
        self._backward = accelerator.backward
        self._load_state = accelerator.load_state
        self._prepared: list[int] = []  # The ids of the models and optimizers at the last look.
        self._trained: list[torch.nn.Module] = []
        # The accelerator lists a model without its DDP wrapper, which alone knows of no_sync().
        self._wrappers: dict[int, torch.nn.Module] = {}  # By the id of the model.

    def prepare(self, *objects: Any, **options: Any) -> Any:
        prepared = self._prepare(*objects, **options)
        for given, made in zip(objects, prepared if len(objects) > 1 else [prepared], strict=True):
            if isinstance(made, torch.nn.Module) and made is not given:
                self._wrappers[id(given)] = made
        self._follow_prepared()
        return prepared

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        if not self._accelerator._optimizers:
            raise ValueError(
                "the accelerator knows no optimizer, so no step would wait for the ranks' vote. "
                "Pass the optimizer to prepare(), and step the one that it returns."
            )
        # prepare_model() and prepare_optimizer() do not pass through prepare().
        self._follow_prepared()
        self._backward(loss, **options)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Accelerate's own does nothing outside fp16."""
        self._refuse_partial_gradients("unscale_gradients() or clip_grad_value_()")
        chosen = self._scaler.optimizers if optimizer is None else optimizer
        for one in chosen if isinstance(chosen, list | tuple) else [chosen]:
            self._scaler.unscale_once(_unwrapped(one))

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        self._refuse_partial_gradients("clip_grad_norm_()")
        norm = self._scaler.clip_grad_norm_(parameters, max_norm, norm_type)
        # A program may gather the norm, which NCCL does only on the device.
        return norm.to(self._accelerator.device, non_blocking=True)

    def load_state(self, *arguments: Any, **options: Any) -> None:
        """An accelerator with a scaler cannot load a checkpoint that was made without one."""
        self._accelerator.scaler = None
        try:
            with self._accelerator.register_load_state_pre_hook(self._load_scaler):
                self._load_state(*arguments, **options)
        finally:
            self._accelerator.scaler = self._scaler

    def _load_scaler(self, _: list[torch.nn.Module], folder: str) -> None:
        if (file := Path(folder, SCALER_NAME)).exists():
            self._scaler.load_state_dict(torch.load(file, weights_only=True))

    def _refuse_partial_gradients(self, caller: str) -> None:
        if not self._accelerator.sync_gradients:
            raise ValueError(
                f"{caller} is called while gradients still accumulate, and the ranks vote only "
                "on whole ones. Call it under `if accelerator.sync_gradients:`."
            )

    def _follow_prepared(self) -> None:
        """Gives the scaler the optimizers, and those of the models that they train."""
        models = self._accelerator._models
        optimizers = [_unwrapped(optimizer) for optimizer in self._accelerator._optimizers]
        prepared = [id(one) for one in (*models, *optimizers)]
        if not optimizers or prepared == self._prepared:
            return
        self._prepared = prepared
        if self._accelerator.has_lomo_optimizer:
            raise ValueError(
                "LOMO changes the weights during the backward pass, which is before the ranks "
                "vote. Use another optimizer."
            )
        trained = self._trained_by(optimizers)
        if trained == self._trained and optimizers == self._scaler.optimizers:
            return
        self._trained = trained
        whole = torch.nn.ModuleList(trained) if len(trained) > 1 else next(iter(trained), None)
        self._scaler.adopt(whole, optimizers)

    def _trained_by(self, optimizers: list[torch.optim.Optimizer]) -> list[torch.nn.Module]:
        if self._chosen_model is not None:
            return [self._chosen_model]
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        unclaimed = {id(parameter) for group in groups for parameter in group["params"]}
        trained = []
        for model in self._accelerator._models:
            if own := unclaimed & {id(parameter) for parameter in model.parameters()}:
                unclaimed -= own
                trained.append(self._wrappers.get(id(model), model))
        return trained
