"""The peer's models, written on PyTorch's fused operators, which is faster than transformers'."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class Model:
    """`modules` holds the parameters, and calling it gives the loss of a batch of samples."""

    def __init__(self, device: str, *parts: nn.Module) -> None:
        self.modules = nn.ModuleList(parts).to(device)
        self.modules.forward = self.loss
        self.parameters = list(self.modules.parameters())
        for parameter in self.parameters:
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def logits(self, ids: Tensor) -> Tensor:
        raise NotImplementedError

    def loss(self, samples: Tensor) -> Tensor:
        logits = self.logits(samples[:, :-1])
        return functional.cross_entropy(logits.flatten(0, 1), samples[:, 1:].flatten())


def padded_embedding(vocabulary: int, width: int) -> nn.Embedding:
    return nn.Embedding(-(-vocabulary // 64) * 64, width)  # Lockstep pads its vocabulary too.


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each is [sequence, position, head, head width]."""
    attended = functional.scaled_dot_product_attention(
        *(part.transpose(1, 2) for part in (q, k, v)),
        is_causal=True,
        enable_gqa=q.size(2) != k.size(2),
    )
    return attended.transpose(1, 2).flatten(2)


class Gpt2(Model):
    def __init__(self, config: dict[str, Any], device: str) -> None:
        width = config["n_embd"]
        self.heads = config["n_head"]
        self.words = padded_embedding(config["vocab_size"], width)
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
        super().__init__(device, self.words, self.positions, self.blocks, self.norm)

    def logits(self, ids: Tensor) -> Tensor:
        x = self.words(ids) + self.positions.weight[: ids.size(1)]
        for norm_1, qkv, attention_out, norm_2, up, down in self.blocks:
            q, k, v = qkv(norm_1(x)).unflatten(2, (3 * self.heads, -1)).chunk(3, dim=2)
            x = x + attention_out(attend(q, k, v))
            x = x + down(functional.gelu(up(norm_2(x)), approximate="tanh"))
        return functional.linear(self.norm(x), self.words.weight)


class Llama(Model):
    """A model whose output head shares the embedding's weights."""

    def __init__(self, config: dict[str, Any], device: str) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.head_width = width // self.heads
        qkv_bias = config["model_type"] == "qwen2"
        self.words = padded_embedding(config["vocab_size"], width)
        self.blocks = nn.ModuleList(
            nn.ModuleList(
                [
                    nn.RMSNorm(width),
                    nn.Linear(width, width + 2 * self.kv_heads * self.head_width, bias=qkv_bias),
                    nn.Linear(width, width, bias=False),
                    nn.RMSNorm(width),
                    nn.Linear(width, inner, bias=False),
                    nn.Linear(width, inner, bias=False),
                    nn.Linear(inner, width, bias=False),
                ]
            )
            for _ in range(config["num_hidden_layers"])
        )
        self.norm = nn.RMSNorm(width)
        rates = config["rope_theta"] ** -(torch.arange(0, self.head_width, 2) / self.head_width)
        angles = torch.outer(torch.arange(config["max_position_embeddings"]), rates)[:, None]
        self.cosines, self.sines = angles.cos().to(device), angles.sin().to(device)
        super().__init__(device, self.words, self.blocks, self.norm)

    def rotate(self, heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, dim=3)
        cos, sin = self.cosines[: heads.size(1)], self.sines[: heads.size(1)]
        return torch.cat([first * cos - second * sin, second * cos + first * sin], 3).type_as(heads)

    def logits(self, ids: Tensor) -> Tensor:
        x = self.words(ids)
        for norm_1, qkv, attention_out, norm_2, gate, up, down in self.blocks:
            heads = qkv(norm_1(x)).unflatten(2, (-1, self.head_width))
            q, k, v = heads.split([self.heads, self.kv_heads, self.kv_heads], dim=2)
            x = x + attention_out(attend(self.rotate(q), self.rotate(k), v))
            normed = norm_2(x)
            x = x + down(functional.silu(gate(normed)) * up(normed))
        return functional.linear(self.norm(x), self.words.weight)


def load_job(file: Path, device: str = "cpu") -> tuple[dict[str, Any], Model, int]:
    """The job, its model with random weights, and the size of the vocabulary."""
    job = json.loads(file.read_text())
    config = json.loads((file.parent / job["model"]["from"] / "config.json").read_text())
    family = Gpt2 if config["model_type"] == "gpt2" else Llama
    return job, family(config, device), config["vocab_size"]
