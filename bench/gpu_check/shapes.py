"""The models that the check trains, as job files."""

import json
from dataclasses import dataclass
from pathlib import Path

from bench.gpu_check.runs import REFERENCE, TOP

WARM_UP_STEPS = 3
TIMED_STEPS = 7


@dataclass(frozen=True)
class Shape:
    model: Path
    length: int
    batch: int
    torch_micro: int  # What fits PyTorch in 80 GB. Lockstep chooses its own.

    def write_job(self, folder: Path) -> Path:
        job = {
            "model": {"from": str(self.model)},
            "data": {"train": str(REFERENCE / "words.txt"), "sequence_length": self.length},
            "batch": {"global": self.batch},
            "steps": WARM_UP_STEPS + TIMED_STEPS,
            "loss_scale": {"initial": 1024},
        }
        (folder / "job.json").write_text(json.dumps(job))
        return folder / "job.json"

    def flops(self) -> float:
        """Of a step, as in the PaLM paper, which counts the masked half of attention too."""
        config = json.loads((self.model / "config.json").read_text())
        if config["model_type"] == "gpt2":
            layers, width = config["n_layer"], config["n_embd"]
            block = 12 * width**2
        else:
            layers, width = config["num_hidden_layers"], config["hidden_size"]
            shared = config["num_key_value_heads"] / config["num_attention_heads"]
            block = (2 + 2 * shared) * width**2 + 3 * width * config["intermediate_size"]
        weights = layers * block + config["vocab_size"] * width
        return float(self.batch * self.length * (6 * weights + 12 * layers * width * self.length))


FULL_SIZE = {
    "gpt2-124m": Shape(TOP / "bench/gpt2-124m", 1024, 64, 64),
    "qwen2.5-0.5b": Shape(TOP / "bench/qwen2.5-0.5b", 1024, 64, 16),
    "qwen2.5-1.5b": Shape(TOP / "bench/qwen2.5-1.5b", 1024, 64, 8),
}
# Stand-ins, which only try the check's own machinery.
TINY = {
    "gpt2-124m": Shape(TOP / "examples/demo/model", 32, 2, 2),
    "qwen2.5-0.5b": Shape(REFERENCE / "llama/model", 32, 2, 2),
    "qwen2.5-1.5b": Shape(REFERENCE / "llama/model", 32, 2, 1),
}
