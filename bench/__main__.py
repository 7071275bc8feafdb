"""Runs one benchmark, or all of them."""

import argparse
from pathlib import Path

from bench import recovery, train_step

BENCHMARKS = {"step": train_step, "recovery": recovery}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("programs", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("name", nargs="?", choices=BENCHMARKS)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name, module in BENCHMARKS.items():
        if arguments.name in (None, name):
            print(f"\n{module.__doc__}\n", flush=True)
            module.run(arguments.programs, arguments.rounds)


main()
