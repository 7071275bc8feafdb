"""Puts Lockstep's scaler into a transformers or TRL Trainer. docs/frameworks.md is the manual."""

from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.utils import is_sagemaker_mp_enabled

import lockstep.torch.accelerate
from lockstep.torch.scaler import GradScaler


def attach(trainer: Trainer, **options: Any) -> GradScaler:
    """Makes the ranks vote on each step, and returns the scaler. Call it before train().

    The options are GradScaler's. A callback could not do this, because none is given the trainer's
    accelerator.
    """
    _refuse_unfit(trainer, options)
    scaler = lockstep.torch.accelerate.attach(trainer.accelerator, **options)
    # Gradients on several meshes would take the trainer's own clipping, which neither unscales
    # nor votes. The scaler's norm spans meshes.
    trainer._has_mixed_mesh_grads = lambda model: False
    trainer.add_callback(_Lifetime(trainer, scaler))
    return scaler


def _refuse_unfit(trainer: Trainer, options: dict[str, Any]) -> None:
    if options.get("clip_norm") is not None:
        raise ValueError(
            "clip_norm would have no effect, because a Trainer names its own limit in each step. "
            "Set max_grad_norm in the TrainingArguments."
        )
    optimizer = getattr(trainer.args.optim, "value", trainer.args.optim)
    if optimizer.endswith(("lomo", "layerwise")):
        raise ValueError(
            f"optim is {optimizer}, which changes the weights during the backward pass, before "
            "the ranks vote. Use an optimizer that steps after it."
        )
    if is_sagemaker_mp_enabled():
        raise ValueError(
            "SageMaker's model parallelism runs the backward pass by itself, so Lockstep cannot "
            "decide its steps. Use DDP or FSDP2."
        )


class _Lifetime(TrainerCallback):  # type: ignore[misc]
    """Each call of train() is one stay in the run."""

    def __init__(self, trainer: Trainer, scaler: GradScaler) -> None:
        self._trainer = trainer
        self._scaler = scaler

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if getattr(self._trainer.optimizer, "scaler", None) is not self._scaler:
            raise ValueError(
                "the trainer's optimizer does not use Lockstep's scaler, as happens when "
                "hyperparameter_search() replaces the accelerator. Make a Trainer for each "
                "trial, with a new optimizer, and call attach() on it."
            )
        # auto_find_batch_size begins again after a step that has run out of memory halfway.
        self._scaler.close()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._scaler.close()
