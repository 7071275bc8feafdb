"""Checks the CUDA back end on real hardware: its results, its bits, its recovery and its speed.

It needs only the standard library, and PyTorch for the rows that race it.
"""

import argparse
import fnmatch
import json
import math
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from bench.gpu_check.rows import Row, all_rows
from bench.gpu_check.runs import Failure, Runner, Skip
from bench.gpu_check.shapes import FULL_SIZE, TINY
from bench.gpu_check.speed import Race, peak_of

LEAST_SECONDS = 5  # With less time left, a row is not begun.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("programs", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("rows", nargs="*", help="names, or patterns such as 'speed-*' (all)")
    parser.add_argument("--list", action="store_true", help="print the rows and their deadlines")
    parser.add_argument("--out", type=Path, help="add a line of JSON to this file after each row")
    parser.add_argument("--seconds", type=float, default=math.inf, help="a deadline for all rows")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="try the check itself, on tiny models")
    parser.add_argument("--batch", type=int, help="sequences in a benchmark's step (64)")
    parser.add_argument("--peak-tflops", type=float, help="for the MFU of a card that is not known")
    return parser.parse_intermixed_args()


def find_card(programs: Path) -> str:
    """The worker's own description of GPU 0. Without one, the check ends here."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            lines = Runner(programs, "cuda", Path(scratch), 60).call(
                programs / "lockstep-worker", "--probe"
            )
        except Failure as failure:
            sys.exit(f"gpu-check: the worker does not start: {failure}")
    print(lines, flush=True)
    if not lines.startswith("gpu: "):
        sys.exit("gpu-check: there is no usable GPU. --device cpu tries the check without one.")
    return lines.splitlines()[0].removeprefix("gpu: ")


def choose_rows(arguments: argparse.Namespace, card: str) -> list[Row]:
    tiny = arguments.tiny or arguments.device == "cpu"
    shapes = TINY if tiny else FULL_SIZE
    if batch := arguments.batch:
        shapes = {
            name: replace(shape, batch=batch, torch_micro=math.gcd(batch, shape.torch_micro))
            for name, shape in shapes.items()
        }
    race = Race(arguments.peak_tflops or peak_of(card))
    rows = all_rows(shapes, race, "fp16" if "sm_75" in card else "bf16", tiny)
    chosen: set[str] = set()
    for pattern in arguments.rows or ["*"]:
        if not (names := fnmatch.filter([row.name for row in rows], pattern)):
            print(f"gpu-check: no row is called {pattern}. --list prints them.", file=sys.stderr)
            sys.exit(2)
        chosen.update(names)
    return [row for row in rows if row.name in chosen]


def run_row(row: Row, arguments: argparse.Namespace, seconds_left: float) -> tuple[str, str]:
    """The verdict, and what there is to say."""
    if seconds_left < LEAST_SECONDS:
        return "not run", "there was no time left"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        runner = Runner(
            arguments.programs, arguments.device, Path(scratch), min(row.seconds, seconds_left)
        )
        try:
            return "passed", row.measure(runner)
        except Skip as skip:
            return "skipped", str(skip)
        except Failure as failure:
            return "failed", str(failure)
        except (OSError, ValueError, LookupError, StopIteration) as error:
            return "failed", repr(error)


def main() -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the row's processes are ended.
    arguments = parse_arguments()
    rows = choose_rows(arguments, card="")
    if arguments.list:
        print("\n".join(f"{row.name:30} {row.seconds:4.0f} s" for row in rows))
        return 0
    card = find_card(arguments.programs) if arguments.device == "cuda" else "cpu"
    start = time.monotonic()
    verdicts: Counter[str] = Counter()
    for row in choose_rows(arguments, card):
        begun = time.monotonic()
        verdict, result = run_row(row, arguments, start + arguments.seconds - begun)
        seconds = round(time.monotonic() - begun, 1)
        verdicts[verdict] += 1
        print(f"{row.name:30} {verdict:8} {seconds:5.0f} s  {result}", flush=True)
        if arguments.out:
            line = {
                "row": row.name,
                "card": card,
                "verdict": verdict,
                "seconds": seconds,
                "result": result,
            }
            with arguments.out.open("a") as out:
                print(json.dumps(line), file=out)
    counts = ", ".join(
        f"{verdicts[verdict]} {verdict}" for verdict in ("passed", "failed", "skipped", "not run")
    )
    print(f"{counts}, on {card}, in {time.monotonic() - start:.0f} s")
    return 1 if verdicts["failed"] or verdicts["not run"] else 0


if __name__ == "__main__":
    sys.exit(main())
