"""Trains a small model with Accelerate, and with Lockstep's scaler.

    python with_accelerate.py --run-dir runs/accelerate
    torchrun --nproc-per-node 2 with_accelerate.py --run-dir runs/accelerate

Run it again with more --steps, and it goes on from its checkpoint.
"""

import argparse
import textwrap
from pathlib import Path

import torch
from accelerate import Accelerator

from lockstep.torch.accelerate import attach

# The model learns to guess each character of Python's own source from the eight before it.
WINDOWS = torch.tensor(list(Path(textwrap.__file__).read_bytes())).unfold(0, 9, 1)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--run-dir", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=40)
    flags = parser.parse_args()

    accelerator = Accelerator(mixed_precision="fp16", cpu=not torch.cuda.is_available())
    # The scale starts too high, so that the first steps overflow and the record has skips.
    scaler = attach(accelerator, run_dir=flags.run_dir, init_scale=2.0**22)

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Embedding(256, 16), torch.nn.Flatten(), torch.nn.Linear(8 * 16, 256)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    if (saved := flags.run_dir / "saved").exists():
        accelerator.load_state(saved)

    for step in range(scaler.state_dict()["step"] + 1, flags.steps + 1):
        random = torch.Generator().manual_seed(1000 * step + accelerator.process_index)
        batch = WINDOWS[torch.randint(len(WINDOWS), (64,), generator=random)].to(accelerator.device)
        loss = torch.nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

        if accelerator.optimizer_step_was_skipped:
            accelerator.print(f"step {step} was skipped")
        if step % 20 == 0:
            accelerator.save_state(saved)
            accelerator.print(f"step {step}: loss {loss.item():.3f}, scale {scaler.get_scale():g}")

    accelerator.end_training()


if __name__ == "__main__":
    main()
