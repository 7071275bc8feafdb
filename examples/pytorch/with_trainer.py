"""Trains a small Mistral with the transformers Trainer, and with Lockstep's scaler.

    python with_trainer.py --run-dir runs/trainer
    torchrun --nproc-per-node 2 with_trainer.py --run-dir runs/trainer

Run it again with more --steps, and it goes on from its checkpoint.
TRL's trainers take the same line.
"""

import argparse
import textwrap
from pathlib import Path

import torch
from transformers import MistralConfig, MistralForCausalLM, Trainer, TrainingArguments

from lockstep.torch.transformers import attach

# The model learns to continue Python's own source.
LINES = torch.tensor(list(Path(textwrap.__file__).read_bytes())).unfold(0, 16, 16)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--run-dir", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=40)
    flags = parser.parse_args()

    torch.manual_seed(0)
    config = MistralConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
    )
    saved = flags.run_dir / "saved"
    arguments = TrainingArguments(
        saved,
        fp16=True,
        use_cpu=not torch.cuda.is_available(),
        max_steps=flags.steps,
        learning_rate=2e-2,
        logging_steps=5,
        save_steps=20,
        report_to="none",
    )
    rows = [{"input_ids": line, "labels": line} for line in LINES]
    trainer = Trainer(MistralForCausalLM(config), arguments, train_dataset=rows)

    # The scale starts too high, so that the first steps overflow and the record has skips.
    attach(trainer, run_dir=flags.run_dir, init_scale=2.0**22)

    trainer.train(resume_from_checkpoint=any(saved.glob("checkpoint-*")))
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
