"""Runs clang-tidy on each C++ file that `bazel aquery --output=jsonproto`, on stdin, compiles.

A file that passed is not checked again until it, a header that it includes, its flags or the
configuration changes.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PRECOMPILED = "-includeprecompiled.h"
# With one level of optimisation, one precompiled header suits every file.
DROPPED_FLAGS = ("-fno-canonical-system-headers", "-frandom-seed=", "-MD", "-O0", "-O1")
FLAGS_WITH_A_FILE = ("-MF", "-o", "-c")


def compile_commands(actions: list[dict[str, list[str]]]) -> dict[str, list[str]]:
    """The compiler and its flags for each source file that is not generated."""
    external = Path("bazel-out").resolve().parents[2] / "external"
    commands = {}
    for action in actions:
        words = action["arguments"]
        source = words[words.index("-c") + 1]
        if not source.startswith("bazel-out/"):
            commands[source] = [
                re.sub("^external(?=/)", lambda _: str(external), word)
                for before, word in zip(["", *words], words, strict=False)
                if not word.startswith(DROPPED_FLAGS)
                and word not in FLAGS_WITH_A_FILE
                and before not in FLAGS_WITH_A_FILE
            ]
    return commands


def fingerprint(source: str, command: list[str]) -> str:
    rule = subprocess.check_output(
        [*(word for word in command if word != PRECOMPILED), "-M", source], text=True
    )
    # Absolute paths are the toolchain's, whose folder is named by its version.
    ours = sorted({word for word in rule.split()[1:] if word[0] not in "/\\"})
    digest = hashlib.sha256(" ".join(command).encode())
    for file in [".clang-tidy", *ours]:
        digest.update(Path(file).read_bytes())
    return digest.hexdigest()


def clang_flags(command: list[str], env: Path) -> list[str]:
    return [
        *(word for word in command[1:] if word != PRECOMPILED),
        "--target=x86_64-conda-linux-gnu",
        f"--gcc-toolchain={env}",
        f"--sysroot={env}/x86_64-conda-linux-gnu/sysroot",
        # For omp.h, which only GCC has here.
        *(f"-idirafter{folder}" for folder in env.glob("lib/gcc/*/*/include")),
        # One instruction set is enough, where the build compiles each kernel for several.
        "-DHWY_COMPILE_ONLY_STATIC",
    ]


def check(source: str, command: list[str], env: Path, linters: Path, header: str) -> bool:
    marker = linters / "passed" / fingerprint(source, command)
    if marker.exists():
        return True
    flags = clang_flags(command, env)
    # Clang refuses a header that was precompiled without OpenMP in a file that has it.
    if PRECOMPILED in command and "-fopenmp" not in command:
        flags += ["-include-pch", header]
    result = subprocess.run(
        [linters / "bin/clang-tidy", "--quiet", source, "--", *flags],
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
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
    ):
        header = f"{folder}/precompiled.pch"
        flags = ["-xc++-header", "-fpch-instantiate-templates", "tools/precompiled.h", "-o", header]
        subprocess.run(
            [linters / "bin/clang++-22", *clang_flags(commands["base/json.cc"], env), *flags],
            check=True,
        )
        results = list(
            pool.map(lambda file: check(file, commands[file], env, linters, header), commands)
        )
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2])))
