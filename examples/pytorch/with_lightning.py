"""Trains a small model with Lightning, and with Lockstep's scaler.

    python with_lightning.py --run-dir runs/lightning [--devices 2]

Run it again with more --steps, and it goes on from its checkpoint.
"""

import argparse
import textwrap
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch

from lockstep.torch.lightning import LockstepPrecision

# The model learns to guess each character of Python's own source from the eight before it.
WINDOWS = torch.tensor(list(Path(textwrap.__file__).read_bytes())).unfold(0, 9, 1)


class CharacterModel(pl.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(256, 16)
        self.head = torch.nn.Linear(8 * 16, 256)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.embedding(batch[:, :-1]).flatten(1))
        return torch.nn.functional.cross_entropy(logits, batch[:, -1])

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--run-dir", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--devices", type=int, default=1)
    flags = parser.parse_args()

    saved = flags.run_dir / "saved/last.ckpt"
    trainer = pl.Trainer(
        # The scale starts too high, so that the first steps overflow and the record has skips.
        plugins=[LockstepPrecision("16-mixed", run_dir=flags.run_dir, init_scale=2.0**22)],
        devices=flags.devices,
        max_steps=flags.steps,
        limit_train_batches=20,
        gradient_clip_val=1.0,
        callbacks=[pl.callbacks.ModelCheckpoint(saved.parent, save_last=True)],
        logger=False,
    )
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(WINDOWS, batch_size=64, shuffle=True)
    trainer.fit(CharacterModel(), loader, ckpt_path=saved if saved.exists() else None)


if __name__ == "__main__":
    main()
