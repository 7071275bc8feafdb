import lightning.pytorch as pl
import torch
from torch.distributed.fsdp import fully_shard

from lockstep.torch.lightning import LockstepPrecision
from tests.client.frameworks.training import MICRO_BATCHES, Model, Outcome, whole, world_size

PRECISIONS = {"fp16": "16-mixed", "bf16": "bf16-mixed", "fp32": "32-true"}
QUIETLY = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Module(pl.LightningModule):
    def __init__(self, training, fused=False):
        super().__init__()
        self.net, self.outcome = Model(), Outcome()
        self.case, self.fused, self.rows, self.loss_sum = training, fused, training.rows(), 0

    def configure_model(self):
        if self.case.layout == "fsdp2":
            fully_shard(self.net.hidden, mesh=self.device_mesh["data_parallel"])
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer, scheduler = self.outcome.optimizer_for(self.net, self.fused)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self):
        return range(len(self.rows) // self.trainer.world_size)

    def training_step(self, _, index):
        # After a resume the index goes on, but the loader begins again.
        row = self.rows[index * self.trainer.world_size + self.global_rank]
        loss = self.net(**torch.utils.data.default_collate([row]))["loss"]
        self.loss_sum += self.trainer.strategy.reduce(loss.detach().clone()).item()
        return loss

    def on_train_batch_end(self, _, __, index):
        if (index + 1) % MICRO_BATCHES == 0:
            self.outcome.losses.append(self.loss_sum / MICRO_BATCHES)
            self.loss_sum = 0
            if self.case.hook is not None:
                self.outcome.norms.append(self.trainer.scaler.decision.grad_norm)

    def on_train_end(self):
        self.outcome.keep_weights(self.net)


class NormLogger(pl.Callback):
    def __init__(self):
        self.norms = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        gradients = [whole(parameter.grad) for parameter in module.parameters()]
        self.norms.append(torch.nn.utils.get_total_norm(gradients).item())


def precision_of(training):
    precision = PRECISIONS.get(training.precision, training.precision)
    if training.hook is not None:
        return {"plugins": [LockstepPrecision(precision, **training.options())]}
    if training.precision == "fp16":
        # This is the plugin that a GPU gets. Asked for by name, a CPU gets bf16.
        return {"plugins": [pl.plugins.MixedPrecision(precision, "cpu", training.stock_scaler())]}
    return {"precision": precision}


def new_trainer(training, **changes):
    strategy = {"alone": "auto", "ddp": "ddp"}.get(training.layout)
    arguments = {
        "devices": world_size(),
        "strategy": strategy or pl.strategies.ModelParallelStrategy(world_size(), 1),
        "max_steps": len(training.steps),
        "accumulate_grad_batches": MICRO_BATCHES,
        "gradient_clip_val": training.max_norm,
    }
    return pl.Trainer(**QUIETLY | precision_of(training) | arguments | changes)


def train(training, callbacks=(), fused=False, **changes):
    # Lightning's own mixed precision cannot clip for a fused optimizer.
    module, logger = Module(training, fused or training.precision == "fp32"), NormLogger()
    callbacks = [*callbacks, logger] if training.hook is None else [*callbacks]
    if training.save_after:
        saver = pl.callbacks.ModelCheckpoint(
            training.folder, "{step}", every_n_train_steps=training.save_after, save_top_k=-1
        )
        callbacks.append(saver)
        changes["enable_checkpointing"] = True
        module.outcome.checkpoint = training.folder / f"step={training.save_after}.ckpt"
    new_trainer(training, callbacks=callbacks, **changes).fit(
        module, ckpt_path=training.resume_from
    )
    module.outcome.norms += logger.norms
    return module.outcome
