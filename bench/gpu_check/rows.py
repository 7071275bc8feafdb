"""The rows of the check. Those that tell most come first, in case the time runs out."""

from collections.abc import Callable
from dataclasses import dataclass

from bench.gpu_check import correctness, faults, nccl, speed
from bench.gpu_check.runs import Runner
from bench.gpu_check.shapes import Shape


@dataclass
class Row:
    name: str
    seconds: float
    measure: Callable[[Runner], str]


def row(name: str, seconds: float, measure: Callable[..., str], *arguments: object) -> Row:
    return Row(name, seconds, lambda runner: measure(runner, *arguments))


def all_rows(shapes: dict[str, Shape], race: speed.Race, half: str, tiny: bool) -> list[Row]:
    """`half` is bf16, or fp16 on a card that lacks that."""
    gpt2, small, large = shapes["gpt2-124m"], shapes["qwen2.5-0.5b"], shapes["qwen2.5-1.5b"]
    case = correctness.reference_case
    return [
        row("case-gpt2", 60, case, "gpt2", half),
        row("speed-gpt2-124m", 90, race.lockstep, gpt2, half),
        row("case-llama", 60, case, "llama", half),
        row("op-tests", 240, correctness.op_tests),
        row("fused-beside-chunked", 90, correctness.fused_beside_chunked, gpt2, half),
        row("same-bits", 90, correctness.same_bits, gpt2, half),
        row("torch-gpt2-124m", 180, race.torch, gpt2, half, "compiled"),
        row("scaler-gpt2-124m", 120, speed.scaler, gpt2),
        row("profile-gpt2-124m", 60, speed.profile, gpt2, half),
        row("speed-qwen2.5-1.5b", 150, race.lockstep, large, half),
        row("kill-and-recover", 120, faults.kill_and_recover, half, 40 if tiny else 800, 1),
        row("kill-and-heal", 120, faults.kill_and_recover, half, 40 if tiny else 800, 2),
        row("nccl-data-2", 60, nccl.reference_case, half, {"data": 2, "zero": 1}),
        row("nccl-kill-and-heal", 120, nccl.kill_and_heal, half, 40 if tiny else 160),
        row("guard-diagnoses", 90, faults.guard_diagnoses, half),
        row("torch-qwen2.5-1.5b", 300, race.torch, large, half, "compiled"),
        row("profile-qwen2.5-1.5b", 120, speed.profile, large, half),
        row("speed-qwen2.5-0.5b", 90, race.lockstep, small, half),
        row("torch-qwen2.5-0.5b", 240, race.torch, small, half, "compiled"),
        row("profile-qwen2.5-0.5b", 90, speed.profile, small, half),
        row("sanitizer-memcheck", 240, correctness.sanitized_op_tests, "memcheck"),
        row("sanitizer-racecheck", 240, correctness.sanitized_op_tests, "racecheck"),
        row("nccl-tensor-2", 60, nccl.reference_case, half, {"tensor": 2}),
        row("nccl-pipeline-2", 60, nccl.reference_case, half, {"pipeline": 2}),
        row("nccl-zero-3", 90, nccl.reference_case, half, {"data": 4, "zero": 3}),
        row("case-qwen3", 60, case, "qwen3", half),
        row("case-gemma3", 60, case, "gemma3", half),
        row("case-lora", 60, case, "lora", half),
        row("case-gpt2-fp16", 60, case, "gpt2", "fp16"),
        row("case-llama-fp16", 60, case, "llama", "fp16"),
        row("case-gpt2-fp32", 60, case, "gpt2", "fp32"),
        # With enough GPUs these two use NCCL, and with one they are staged through the host.
        row("case-data-2", 60, case, "gpt2", "fp32", "parallel.data=2"),
        row("case-tensor-2-data-2", 90, case, "gpt2", "fp16", "parallel={tensor: 2, data: 2}"),
        row("scan-and-update", 60, speed.optimizer_passes, 30_000_000 if tiny else 124_000_000),
        row("speed-gpt2-124m-any-bits", 90, race.lockstep, gpt2, half, "deterministic=false"),
        row("speed-gpt2-124m-separate-gelu", 90, race.lockstep, gpt2, half, "gelu=separate"),
        row("speed-gpt2-124m-fp16", 90, race.lockstep, gpt2, "fp16"),
        row("torch-gpt2-124m-fp16", 180, race.torch, gpt2, "fp16", "compiled"),
        row("torch-gpt2-124m-eager", 90, race.torch, gpt2, half, "eager"),
    ]
