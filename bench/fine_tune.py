"""One epoch of a chat fine-tune, in Lockstep and in TRL's SFTTrainer."""

import json
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bench.mixed_chats import write_chats
from bench.processes import TORCH_ENVIRONMENT, Programs, finish, json_from, started
from bench.rounds import Figures, Results, Target
from bench.training import WARM_UP_STEPS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 512
SAMPLES = 2  # In a step.
CHATS = 48
CHATS_IN_A_STEP = 6  # So that TRL takes as many steps without packing as both do with it.
MANY_CHATS = 5000  # For the share of real tokens in an epoch of a usual size.
TRIAL_STEPS = WARM_UP_STEPS + 2
SPEED = Target(least=1.3)
FILL = Target(least=0.95)

Settings = dict[str, Any]


def micro_batches(size: int, in_a_step: int) -> Settings:
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": in_a_step // size}


# TRL's ways to form a step. None lets a chat see another.
BATCHINGS: dict[str, Settings] = {
    "a chat at a time": micro_batches(1, CHATS_IN_A_STEP),
    "grouped by length": micro_batches(3, CHATS_IN_A_STEP)
    | {"train_sampling_strategy": "group_by_length"},
    "padding-free": micro_batches(CHATS_IN_A_STEP, CHATS_IN_A_STEP) | {"padding_free": True},
    "packed": micro_batches(SAMPLES, SAMPLES) | {"packing": True},
    "packed, a sample at a time": micro_batches(1, SAMPLES) | {"packing": True},
}


def speed_of(steps: list[tuple[float | None, int]]) -> dict[str, float]:
    """Each step is its seconds, or None if it is not to be timed, and its real tokens."""
    timed = [(seconds, tokens) for seconds, tokens in steps[WARM_UP_STEPS:] if seconds is not None]
    if not timed:
        sys.exit("torch.compile was still compiling in the last step. Raise TRIAL_STEPS.")
    return {
        "tokens/s": sum(tokens for _, tokens in timed) / sum(seconds for seconds, _ in timed),
        "tokens": sum(tokens for _, tokens in steps),
        "steps": len(steps),
    }


def positions_of(rows: list[dict[str, Any]]) -> int:
    """A row's last token is only a target, and takes no position."""
    return sum(row["tokens"] - 1 for row in rows)


@dataclass(frozen=True)
class FineTune:
    programs: Programs
    folder: Path
    precision: str

    @property
    def model(self) -> Path:
        return self.folder / "model"

    def lockstep(self, *arguments: object) -> str:
        # This Python has all that preparing the chats needs.
        environment = {"LOCKSTEP_PYTHON": sys.executable}
        program = self.programs.product("lockstep")
        with started(program, *arguments, environment=environment) as process:
            return finish(process)[0]

    def write_job(self, data: Path) -> Path:
        job = {
            "model": {"from": str(self.model)},
            "data": {"train": str(data), "sequence_length": LENGTH},
            "batch": {"global": SAMPLES},
            "epochs": 1,
            "device": "cpu",
            "precision": self.precision,
            "optimizer": {"lr": 2e-5, "schedule": "linear"},
        }
        path = self.folder / "job.json"
        path.write_text(json.dumps(job))
        return path

    def in_lockstep(self, chats: Path) -> Figures:
        run = self.folder / "run"
        self.lockstep("train", self.write_job(chats), f"--run-dir={run}")
        steps, samples = [], []
        for line in self.lockstep("history", run, "--json").splitlines():
            number = json.loads(line)["step"]
            step = json.loads(self.lockstep("explain", number, f"--run-dir={run}", "--json"))
            if not step["applied"]:
                sys.exit("a step was skipped, which would flatter the time")
            filled = [sample["rows"] for sample in step["samples"] if sample.get("rows")]
            steps.append((step["seconds"], sum(row["tokens"] for rows in filled for row in rows)))
            samples += filled
        shutil.rmtree(run)
        positions = sum(map(positions_of, samples))
        return speed_of(steps) | {
            "fill of samples": positions / (len(samples) * LENGTH),
            "fill of epoch": positions / (len(steps) * SAMPLES * LENGTH),
        }

    def in_trl(self, chats: Path, settings: Settings) -> Figures:
        settings = settings | {"max_length": LENGTH + 1, "bf16": self.precision == "bf16"}
        environment = TORCH_ENVIRONMENT | {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
        command = [sys.executable, "-m", "bench.trl_epoch", self.model, chats, json.dumps(settings)]
        return speed_of(json_from(*command, environment=environment))

    def fill_of_many_chats(self) -> float:
        """Nothing is trained. A coordinator without workers says how many steps the epoch has."""
        chats, dataset, run = (self.folder / name for name in ("many.jsonl", "many", "many-run"))
        write_chats(chats, MANY_CHATS)
        self.lockstep("prepare", chats, f"--model={self.model}", f"--out={dataset}")
        with self.programs.coordinator(self.write_job(dataset), run):
            steps = json.loads(self.lockstep("status", f"--run-dir={run}", "--json"))["steps"]
        positions = sum(min(length - 1, LENGTH) for length in row_lengths(dataset))
        return float(positions / (steps * SAMPLES * LENGTH))


def row_lengths(dataset: Path) -> list[int]:
    """Reads Megatron's index, in which an int32 for each sequence follows 34 bytes of header."""
    index = memoryview(dataset.with_suffix(".idx").read_bytes())
    sequences = int.from_bytes(index[18:26], "little")
    return list(index[34 : 34 + 4 * sequences].cast("i"))


def fastest_trl(fine_tune: FineTune, chats: Path) -> tuple[str, Settings]:
    """Tries each batching for a few steps, and then the fastest of them under torch.compile."""
    candidates = dict(BATCHINGS)
    speeds: dict[str, float] = {}

    def try_out(name: str) -> None:
        trial = candidates[name] | {"max_steps": TRIAL_STEPS}
        speeds[name] = fine_tune.in_trl(chats, trial)["tokens/s"]
        print(f"{name:36} {speeds[name]:12.5g}", flush=True)

    print(f"{'A trial of TRL':36} {'tokens/s':>12}")
    for name in BATCHINGS:
        try_out(name)
    eager = max(speeds, key=speeds.__getitem__)
    candidates[f"{eager}, compiled"] = BATCHINGS[eager] | {"torch_compile": True}
    try_out(f"{eager}, compiled")
    print()
    fastest = max(speeds, key=speeds.__getitem__)
    return fastest, candidates[fastest]


def fastest_precision() -> str:
    """Without instructions for bf16 products, PyTorch is several times as fast in fp32."""
    import torch

    capabilities = torch.cpu.get_capabilities()
    native = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return "bf16" if native else "fp32"


def run(programs: Programs, rounds: int) -> None:
    """An epoch of chats of mixed length on SmolLM2-135M-Instruct, beside TRL at its fastest."""
    with tempfile.TemporaryDirectory() as folder:
        fine_tune = FineTune(programs, Path(folder), fastest_precision())
        download = [sys.executable, "-m", "lockstep.download", MODEL, fine_tune.model]
        package = {"PYTHONPATH": str(programs.folder / "python/package")}
        with started(*download, environment=package) as process:
            finish(process)
        chats = Path(folder, "chats.jsonl")
        write_chats(chats, CHATS)
        many = fine_tune.fill_of_many_chats()
        name, settings = fastest_trl(fine_tune, chats)
        peer, ours = f"TRL, {name}", "Lockstep"
        contenders = {
            peer: partial(fine_tune.in_trl, chats, settings),
            ours: partial(fine_tune.in_lockstep, chats),
        }
        results = Results(contenders, rounds)

    tokens = results.median(ours, "tokens")
    if tokens != results.median(peer, "tokens"):
        sys.exit(f"Lockstep trained on {tokens:g} tokens, and TRL on another number")
    steps = " and ".join(f"{results.median(side, 'steps'):g}" for side in (peer, ours))
    print(f"{CHATS} chats of {tokens:g} tokens, in {fine_tune.precision}, in {steps} steps")
    results.table("tokens/s", peer, {ours: SPEED})

    print("The share of positions that hold real tokens")
    for label, share in {
        f"{CHATS} chats, the samples that have any": results.median(ours, "fill of samples"),
        f"{CHATS} chats, the whole epoch": results.median(ours, "fill of epoch"),
        f"{MANY_CHATS} chats, the whole epoch": many,
    }.items():
        print(f"{label:36} {share:12.4f}  {FILL.verdict(share)}")
    print(flush=True)
