"""Makes a reference case: docs/numerics.md in float64, with transformers and PyTorch's AdamW.

    python -m tests.crosscheck.torch_reference FOLDER

FOLDER holds job.json, with every optimizer key and no shuffling, and model/config.json. If
the job has `lora.from`, that folder holds an adapter_config.json, and peft's adapter is trained.
"""

import json
import math
import sys
from pathlib import Path

import peft
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM


def save(model, file):
    tensors = {name: value.detach().float() for name, value in model.named_parameters()}
    save_file(tensors, file, metadata={"format": "pt"})


def rate_of(update, steps, lr, min_lr, warmup_steps, schedule, **_):
    if update <= warmup_steps:
        return lr * update / warmup_steps
    angle = math.pi * (update - warmup_steps) / (steps - warmup_steps)
    return lr if schedule == "constant" else min_lr + (lr - min_lr) * (1 + math.cos(angle)) / 2


def with_adapter(model, folder):
    """Draws an adapter's weights into its folder, and leaves its config as it was written."""
    model = peft.get_peft_model(model, peft.LoraConfig.from_pretrained(folder))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.requires_grad = True
            parameter.data += torch.randn_like(parameter) / 20
    tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    return model.eval()


def make_case(folder):
    job = json.loads((folder / "job.json").read_text())
    settings = job["optimizer"]
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder / "model")).eval()
    for parameter in model.parameters():
        # Off their round values, so that a bias or a gain that is mishandled shows.
        parameter.data += torch.randn_like(parameter) / 20
    save(model, folder / "model/model.safetensors")
    if "lora" in job:
        model = with_adapter(model, folder / job["lora"]["from"])
    model.double()

    groups = [
        {"params": [parameter], "weight_decay": settings["weight_decay"] * (parameter.dim() > 1)}
        for parameter in model.parameters()
        if parameter.requires_grad
    ]
    adamw = torch.optim.AdamW(groups, betas=settings["betas"], eps=settings["eps"])
    text = torch.tensor(list((folder / job["data"]["train"]).read_bytes()))
    length, batch = job["data"]["sequence_length"], job["batch"]["global"]
    samples = text.unfold(0, length + 1, length)

    with (folder / "expected.jsonl").open("w") as expected:
        for step in range(1, job["steps"] + 1):
            tokens = samples[torch.arange((step - 1) * batch, step * batch) % len(samples)]
            logits = model(tokens[:, :-1]).logits
            loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])
            adamw.zero_grad()
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(
                model.parameters(), settings["clip_norm"] or math.inf
            )
            rate = rate_of(step, job["steps"], **settings)
            for group in adamw.param_groups:
                group["lr"] = rate
            adamw.step()
            row = {"step": step, "applied": True, "loss": loss.item(), "grad_norm": norm.item()}
            print(json.dumps(row | {"learning_rate": rate}), file=expected)
    save(model.merge_and_unload() if "lora" in job else model, folder / "final.safetensors")


if __name__ == "__main__":
    make_case(Path(sys.argv[1]))
