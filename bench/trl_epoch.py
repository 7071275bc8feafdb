"""usage: python -m bench.trl_epoch MODEL CHATS SETTINGS

Trains with TRL's SFTTrainer for one epoch, and prints each step's seconds and real tokens.
SETTINGS is a JSON object of SFTConfig's arguments.
"""

import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch._dynamo.utils import counters
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

# Whatever would cost time and is not training is off. Of TRL's defaults, that is the recomputation
# of activations and the padding to multiples of 128.
FAST = {
    "use_cpu": True,
    "gradient_checkpointing": False,
    "pad_to_multiple_of": None,
    "optim": "adamw_torch_fused",
    "dataloader_pin_memory": False,
    "logging_strategy": "no",
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


class StepTimer(TrainerCallback):  # type: ignore[misc]
    """A step in which torch.compile has met a new shape gets no time, since a long run has few."""

    def __init__(self) -> None:
        self.seconds: list[float | None] = []
        self.last_end = time.perf_counter()
        self.graphs = 0

    def on_step_end(self, *_: object, **__: object) -> None:
        end, graphs = time.perf_counter(), counters["stats"]["unique_graphs"]
        self.seconds.append(end - self.last_end if graphs == self.graphs else None)
        self.last_end, self.graphs = end, graphs


def count_tokens(trainer: SFTTrainer) -> list[int]:
    """The list grows by each micro-batch's real tokens. TRL's own count has padding in it."""
    collate = trainer.data_collator
    counts = []

    def count_and_collate(samples: list[dict[str, Any]]) -> Any:
        counts.append(sum(len(sample["input_ids"]) for sample in samples))
        return collate(samples)

    trainer.data_collator = count_and_collate
    return counts


def train(model: str, chats: Path, settings: dict[str, Any]) -> list[tuple[float | None, int]]:
    rows = [json.loads(line) for line in chats.read_text().splitlines()]
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": torch.float32},
            assistant_only_loss=True,
            num_train_epochs=1,
            **FAST | settings,
        )
        trainer = SFTTrainer(
            model, config, train_dataset=Dataset.from_list(rows), callbacks=[timer]
        )
        counts = count_tokens(trainer)
        trainer.train()
    tokens = [sum(step) for step in batched(counts, config.gradient_accumulation_steps)]
    # With `max_steps`, the loader has read ahead of the last step.
    return list(zip(timer.seconds, tokens, strict=False))


def main() -> None:
    model, chats, settings = sys.argv[1:]
    with redirect_stdout(sys.stderr):
        steps = train(model, Path(chats), json.loads(settings))
    print(json.dumps(steps))


if __name__ == "__main__":
    main()
