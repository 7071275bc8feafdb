"""The peer: trains a job's model in PyTorch, and prints each step's seconds as a JSON list.

The model is written directly on PyTorch's fused operators, which is faster than transformers' own.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional


class Gpt2:
    def __init__(self, config: dict[str, int], device: str) -> None:
        width = config["n_embd"]
        self.heads = config["n_head"]
        self.words = nn.Embedding(-(-config["vocab_size"] // 64) * 64, width)  # Padded, as ours is.
        self.positions = nn.Embedding(config["n_positions"], width)
        self.blocks = nn.ModuleList(
            nn.ModuleList(
                [
                    nn.LayerNorm(width),
                    nn.Linear(width, 3 * width),
                    nn.Linear(width, width),
                    nn.LayerNorm(width),
                    nn.Linear(width, 4 * width),
                    nn.Linear(4 * width, width),
                ]
            )
            for _ in range(config["n_layer"])
        )
        self.norm = nn.LayerNorm(width)
        self.modules = nn.ModuleList([self.words, self.positions, self.blocks, self.norm]).to(
            device
        )
        self.modules.forward = self.loss
        self.parameters = list(self.modules.parameters())
        for parameter in self.parameters:
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def loss(self, samples: Tensor) -> Tensor:
        x = self.words(samples[:, :-1]) + self.positions.weight[: samples.size(1) - 1]
        for norm_1, qkv, attention_out, norm_2, up, down in self.blocks:
            q, k, v = (
                part.unflatten(2, (self.heads, -1)).transpose(1, 2)
                for part in qkv(norm_1(x)).chunk(3, dim=2)
            )
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + attention_out(attended.transpose(1, 2).flatten(2))
            x = x + down(functional.gelu(up(norm_2(x)), approximate="tanh"))
        logits = functional.linear(self.norm(x), self.words.weight)
        return functional.cross_entropy(logits.flatten(0, 1), samples[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"], default="fp32")
    parser.add_argument("--mode", choices=["eager", "compiled"], default="eager")
    arguments = parser.parse_args()
    device, precision = arguments.device, arguments.precision
    job = json.loads(arguments.job.read_text())
    config = json.loads((arguments.job.parent / job["model"]["from"] / "config.json").read_text())

    model = Gpt2(config, device)
    loss_of = torch.compile(model.loss) if arguments.mode == "compiled" else model.loss
    optimizer = torch.optim.AdamW(model.parameters, lr=3e-4, betas=(0.9, 0.95), fused=True)
    scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=precision == "fp16")
    half = torch.float16 if precision == "fp16" else torch.bfloat16
    shape = (job["batch"]["global"], job["data"]["sequence_length"] + 1)
    seconds = []
    for _ in range(job["steps"]):
        start = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast(device, half, enabled=precision != "fp32"):
            loss = loss_of(torch.randint(config["vocab_size"], shape, device=device))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        loss.item()  # Waits for the device.
        seconds.append(time.perf_counter() - start)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
