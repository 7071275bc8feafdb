import os

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState

from lockstep.torch.accelerate import attach
from tests.client.frameworks.training import MICRO_BATCHES, Model, Outcome, whole


def forget_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.pop("ACCELERATE_USE_FSDP", None)


def allow_fsdp():
    """Accelerate shards only when it takes its ranks for GPUs. The device stays the CPU."""
    PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU


def use_stock_fp16(accelerator, training):
    """Sets what Accelerate sets for fp16 on a GPU, and leaves out on a CPU."""
    if training.precision == "fp16":
        accelerator.native_amp, accelerator.scaler = True, training.stock_scaler()


def new_accelerator(precision="bf16", **arguments):
    forget_state()
    if "fsdp_plugin" in arguments:
        allow_fsdp()
    return Accelerator(cpu=True, mixed_precision=precision.replace("fp32", "no"), **arguments)


def train(training):
    arguments = {"gradient_accumulation_steps": MICRO_BATCHES}
    if training.layout == "fsdp2":
        arguments["fsdp_plugin"] = FullyShardedDataParallelPlugin(fsdp_version=2)
    accelerator = new_accelerator(training.precision, **arguments)
    if training.hook is None:
        use_stock_fp16(accelerator, training)
    else:
        attach(accelerator, **training.options())

    outcome, model = Outcome(), Model()
    optimizer, scheduler = outcome.optimizer_for(model)
    loader = torch.utils.data.DataLoader(training.rows())
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    assert hasattr(model, "reshard") == (training.layout == "fsdp2")
    step, loss_sum = 0, 0
    if training.resume_from:
        accelerator.load_state(training.resume_from)
        step = int(training.resume_from.name.removeprefix("checkpoint-"))

    for batch in accelerator.skip_first_batches(loader, step * MICRO_BATCHES):
        with accelerator.accumulate(model):
            loss = model(**batch)["loss"]
            accelerator.backward(loss)
            loss_sum += accelerator.reduce(loss.detach(), "sum").item()
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), training.max_norm)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            outcome.norms.append(whole(norm).item())
            outcome.losses.append(loss_sum / MICRO_BATCHES / accelerator.num_processes)
            step, loss_sum = step + 1, 0
            if step == training.save_after:
                outcome.checkpoint = accelerator.save_state(training.folder / f"checkpoint-{step}")

    outcome.keep_weights(model)
    if training.hook is not None:
        accelerator.scaler.close()
    return outcome
