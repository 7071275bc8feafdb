"""Runs clang-tidy on each C++ file that `bazel aquery --output=jsonproto`, on stdin, compiles.

A file that passed is not checked again until it, a header that it includes, its flags or the
configuration changes.
"""

import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

GCC_ONLY_FLAGS = ("-includeprecompiled.h", "-fno-canonical-system-headers", "-frandom-seed=", "-MD")
FLAGS_WITH_A_FILE = ("-MF", "-o", "-c")


def compile_commands(actions: list[dict[str, list[str]]]) -> dict[str, list[str]]:
    """The compiler and its flags for each source file that is not generated."""
    commands = {}
    for action in actions:
        words = action["arguments"]
        source = words[words.index("-c") + 1]
        if not source.startswith("bazel-out/"):
            commands[source] = [
                word
                for before, word in zip(["", *words], words, strict=False)
                if not word.startswith(GCC_ONLY_FLAGS)
                and word not in FLAGS_WITH_A_FILE
                and before not in FLAGS_WITH_A_FILE
            ]
    return commands


def fingerprint(source: str, command: list[str]) -> str:
    rule = subprocess.run([*command, "-M", source], capture_output=True, text=True, check=True)
    # Absolute paths are the toolchain's, whose folder is named by its version.
    ours = sorted({word for word in rule.stdout.split()[1:] if word[0] not in "/\\"})
    digest = hashlib.sha256(" ".join(command).encode())
    for file in [".clang-tidy", *ours]:
        digest.update(Path(file).read_bytes())
    return digest.hexdigest()


def check(source: str, command: list[str], env: Path, linters: Path) -> bool:
    marker = linters / "passed" / fingerprint(source, command)
    if marker.exists():
        return True
    toolchain = [
        "--target=x86_64-conda-linux-gnu",
        f"--gcc-toolchain={env}",
        f"--sysroot={env}/x86_64-conda-linux-gnu/sysroot",
        # For omp.h, which only GCC has here.
        *(f"-idirafter{folder}" for folder in env.glob("lib/gcc/*/*/include")),
        # One instruction set is enough, where the build compiles each kernel for several.
        "-DHWY_COMPILE_ONLY_STATIC",
    ]
    result = subprocess.run(
        [linters / "bin/clang-tidy", "--quiet", source, "--", *command[1:], *toolchain],
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    marker.touch()
    return True


def main(env: Path, linters: Path) -> int:
    (linters / "passed").mkdir(exist_ok=True)
    commands = compile_commands(json.load(sys.stdin)["actions"])
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda file: check(file, commands[file], env, linters), commands))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2])))
