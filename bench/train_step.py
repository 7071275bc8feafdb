"""The whole training step: on one worker beside PyTorch, and shared between two."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.processes import Programs
from bench.rounds import HERE, JOB, Figures, Results, Target
from bench.training import products_alone, train_lockstep, train_torch


def has_native_bf16() -> bool:
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def beside_torch(programs: Programs, job: Path, rounds: int) -> tuple[Results, str]:
    """Also returns PyTorch's fastest mode. 16-bit modes that the CPU would emulate are left out."""
    contenders: dict[str, Callable[[], Figures]] = {}
    for precision in ["fp32", "bf16"] if has_native_bf16() else ["fp32"]:
        for mode in ("eager", "compiled"):
            contenders[f"PyTorch {precision}, {mode}"] = partial(
                train_torch, job, f"--precision={precision}", f"--mode={mode}"
            )
    contenders["PyTorch fp32, eager, plain malloc"] = partial(train_torch, job, tuned=False)
    for precision in ("fp16", "bf16", "fp32"):
        contenders[f"Lockstep {precision}"] = partial(
            train_lockstep, programs, job, f"precision={precision}"
        )
    contenders["The products alone, in fp32"] = partial(products_alone, programs, job)
    results = Results(contenders, rounds)
    return results, results.least("PyTorch", "step ms")


def print_speeds(results: Results, peer: str, target: Target) -> None:
    """Native bf16 doubles a CPU's peak, which fp16 and fp32 cannot use. So fp32 is shown too."""
    results.table("tokens/s", peer, dict.fromkeys(results.names("Lockstep"), target))
    if (in_fp32 := results.least("PyTorch fp32", "step ms")) != peer:
        results.table("tokens/s", in_fp32)


def run_small(programs: Programs, rounds: int) -> None:
    """The whole step of the benchmark's model, on all cores."""
    results, peer = beside_torch(programs, JOB, rounds)
    print_speeds(results, peer, Target(least=1.4))
    results.table("peak MiB", peer)


def run_large(programs: Programs, rounds: int) -> None:
    """The whole step of GPT-2 124M and of a Llama of 135M, at sequence 1,024."""
    for model in ("gpt2-124m", "llama-135m"):
        print(model, flush=True)
        results, peer = beside_torch(programs, HERE / f"{model}.json", rounds)
        print_speeds(results, peer, Target(least=1.3))
        results.table("peak MiB", peer, dict.fromkeys(results.names("Lockstep"), Target(most=0.7)))


def run_parallel(programs: Programs, rounds: int) -> None:
    """Two workers with half the cores each, beside one worker with all of them."""
    two = partial(train_lockstep, programs, JOB, workers=2)
    contenders: dict[str, Callable[[], Figures]] = {
        "One worker": partial(train_lockstep, programs, JOB),
        "Data 2": partial(two, "parallel.data=2"),
        "Data 2, ZeRO-1": partial(two, "parallel={data: 2, zero: 1}"),
        "Tensor 2": partial(two, "parallel.tensor=2"),
        "PyTorch DDP over Gloo, fp32": partial(train_torch, JOB, ranks=2),
    }
    targets = dict.fromkeys(["Data 2", "Tensor 2"], Target(least=0.85))
    Results(contenders, rounds).table("tokens/s", "One worker", targets)
