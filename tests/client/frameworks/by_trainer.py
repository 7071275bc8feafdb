from transformers import Trainer, TrainingArguments

from lockstep.torch.transformers import attach
from tests.client.frameworks.by_accelerate import allow_fsdp, forget_state, use_stock_fp16
from tests.client.frameworks.training import MICRO_BATCHES, Model, Outcome, world_size


class SeparateOptimizerTrainer(Trainer):
    """A Trainer takes no ready-made optimizer under FSDP."""

    outcome = None

    def create_optimizer(self, model=None):
        if self.optimizer is None:
            self.optimizer, self.lr_scheduler = self.outcome.optimizer_for(self.model)
        return self.optimizer


def arguments_for(training, kind=TrainingArguments, **changes):
    forget_state()
    arguments = {
        "output_dir": training.folder,
        "use_cpu": True,
        "ddp_backend": "gloo" if world_size() > 1 else None,
        "fp16": training.precision == "fp16",
        "bf16": training.precision == "bf16",
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "train_sampling_strategy": "sequential",
        "max_steps": len(training.steps),
        "max_grad_norm": training.max_norm,
        "logging_steps": 1,
        "save_strategy": "steps" if training.save_after else "no",
        "save_steps": training.save_after or 1,
        "report_to": "none",
        "disable_tqdm": True,
    }
    if training.layout != "fsdp2":
        return kind(**arguments | changes)
    sharded = kind(**arguments | changes, fsdp=True, fsdp_config={"auto_wrap_policy": "NO_WRAP"})
    allow_fsdp()
    return sharded


def new_trainer(training, **changes):
    arguments = arguments_for(training, **changes)
    trainer = SeparateOptimizerTrainer(Model(), arguments, train_dataset=training.rows())
    trainer.outcome = Outcome()
    return trainer


def train(training):
    trainer = new_trainer(training)
    if training.hook is None:
        use_stock_fp16(trainer.accelerator, training)
    else:
        attach(trainer, **training.options())
    trainer.train(training.resume_from and str(training.resume_from))
    assert hasattr(trainer.model, "reshard") == (training.layout == "fsdp2")

    outcome = trainer.outcome
    logs = [log for log in trainer.state.log_history if "grad_norm" in log]
    outcome.norms = [log["grad_norm"] for log in logs]
    outcome.losses = [log["loss"] for log in logs]
    outcome.checkpoint = training.folder / f"checkpoint-{training.save_after}"
    outcome.keep_weights(trainer.model)
    return outcome
