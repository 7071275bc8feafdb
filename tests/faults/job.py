"""A job whose steps take a millisecond or two, and that runs until it is stopped."""

import json

from tests.harness import REFERENCE, Run

MODEL = {"model_type": "gpt2", "n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 16}


def endless_run(folder):
    """Its data is four files in folder/data, and its checkpoints go to folder/shared."""
    for name in ("model", "data", "shared"):
        (folder / name).mkdir()
    (folder / "model/config.json").write_text(json.dumps(MODEL | {"vocab_size": 256}))
    text = (REFERENCE / "words.txt").read_bytes()
    for part in range(4):
        (folder / f"data/{part}.txt").write_bytes(text[part * 1000 :][:1000])
    job = {
        "model": {"from": "model"},
        "data": {"train": "data/*.txt", "sequence_length": 16},
        "batch": {"global": 4},
        "steps": 10**9,
        "precision": "fp16",
        "threads": 1,
        "loss_scale": {"growth_interval": 30},
        "optimizer": {"schedule": "constant"},
        "parallel": {"data": 2, "zero": 1},
        "checkpoint": {"every_steps": 20, "keep": 2, "dir": "shared"},
        "faults": {"heartbeat_timeout": "2s", "step_timeout": "1m"},
    }
    (folder / "job.json").write_text(json.dumps(job))
    return Run(folder / "run", folder / "job.json")


def assert_undisturbed(run, *settings):
    """Trains the same steps with no fault, and requires the same history and weights."""
    bits = run.bits()
    calm = Run(run.folder.with_name("calm"), run.job)
    calm.train(f"steps={len(bits[0])}", "checkpoint={every_steps: 0, dir: null}", *settings)
    assert bits == calm.bits()
    assert not run.events("checkpoint_damaged")
