"""Runs clang-tidy on each C++ file that `bazel aquery --output=jsonproto`, on stdin, compiles.

A file that passed is not checked again until it, a header that it includes, its flags or the
configuration changes.
"""

import functools
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PRECOMPILED = "-includeprecompiled.h"
# Clang does not know the first two. Without the last two every file has the same level of
# optimization, so one precompiled header suits them all.
DROPPED_FLAGS = ("-fno-canonical-system-headers", "-frandom-seed=", "-MD", "-O0", "-O1")
FLAGS_WITH_A_FILE = ("-MF", "-o", "-c")
# Each names a folder of the toolchain, and a changed pin changes that name.
TOOLCHAIN_VARIABLES = (
    "LOCKSTEP_ENV",
    "LOCKSTEP_GLOO",
    "LOCKSTEP_CUDA_ROOT",
    "LOCKSTEP_CUDNN",
    "LOCKSTEP_HEADERS",
)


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
                if not word.startswith(DROPPED_FLAGS)
                and word not in FLAGS_WITH_A_FILE
                and before not in FLAGS_WITH_A_FILE
            ]
    return commands


def included_files(source: str, command: list[str]) -> set[Path]:
    """The source, and every file of the checkout or of its build that it may include.

    This follows each name in a preprocessor line, whatever the conditions around it, and into every
    folder that has it. So it finds a few files too many, but far sooner than the preprocessor.
    """
    flags = " ".join(command)
    # Absolute and external folders are the toolchain's, whose version is in the fingerprint.
    folders = re.findall(r" -(?:I|iquote|isystem) ?(?!external|/| )(\S+)", flags)
    found: set[Path] = set()
    pending = [(Path(), name) for name in [source, *re.findall(r" -include ?(\S+)", flags)]]
    while pending:
        beside, name = pending.pop()
        for folder in [beside, *folders]:
            file = Path(os.path.normpath(Path(folder, name)))
            if file not in found and file.is_file():
                found.add(file)
                pending += [(file.parent, name) for name in names_in_directives(file)]
    return found


@functools.cache
def names_in_directives(file: Path) -> list[str]:
    """A #define counts too, since Highway includes a kernel's file again through a macro."""
    return re.findall(r'(?m)^\s*#\s*(?:include|define \w+)\s*["<]([\w./-]+)[">]', file.read_text())


def fingerprint(source: str, command: list[str]) -> str:
    """A hash of all that clang-tidy's verdict on the source depends on."""
    toolchain = [os.environ[name] for name in TOOLCHAIN_VARIABLES]
    digest = hashlib.sha256(" ".join([source, *command, *toolchain]).encode())
    configurations = [folder / ".clang-tidy" for folder in Path(source).parents]
    for file in [Path(__file__), *configurations, *sorted(included_files(source, command))]:
        if file.exists():
            digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def clang_flags(command: list[str], env: Path) -> list[str]:
    external = Path("bazel-out").resolve().parents[2] / "external"
    return [
        *(
            re.sub("^external(?=/)", lambda _: str(external), word)
            for word in command[1:]
            if word != PRECOMPILED
        ),
        "--target=x86_64-conda-linux-gnu",
        f"--gcc-toolchain={env}",
        f"--sysroot={env}/x86_64-conda-linux-gnu/sysroot",
        # For omp.h, which only GCC has here.
        *(f"-idirafter{folder}" for folder in env.glob("lib/gcc/*/*/include")),
        # One instruction set is enough, where the build compiles each kernel for several.
        "-DHWY_COMPILE_ONLY_STATIC",
    ]


def precompile(commands: Iterable[list[str]], env: Path, linters: Path, header: str) -> None:
    """Precompiles the header with the plainest flags: those of the shortest command."""
    plainest = min((command for command in commands if PRECOMPILED in command), key=len)
    flags = ["-xc++-header", "-fpch-instantiate-templates", "tools/precompiled.h", "-o", header]
    subprocess.run([linters / "bin/clang++-22", *clang_flags(plainest, env), *flags], check=True)


def check(source: str, command: list[str], env: Path, linters: Path, header: str) -> bool:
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
    return result.returncode == 0


def main(env: Path, linters: Path) -> int:
    (linters / "passed").mkdir(exist_ok=True)
    commands = compile_commands(json.load(sys.stdin)["actions"])
    markers = {file: linters / "passed" / fingerprint(file, commands[file]) for file in commands}
    changed = [file for file in commands if not markers[file].exists()]
    failures = 0
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
    ):
        header = f"{folder}/precompiled.pch"
        if changed:
            precompile(commands.values(), env, linters, header)
        verdicts = pool.map(lambda file: check(file, commands[file], env, linters, header), changed)
        for file, clean in zip(changed, verdicts, strict=True):
            if clean:
                markers[file].touch()
            else:
                failures += 1
    print(
        f"clang-tidy: {len(commands) - failures} of {len(commands)} files are clean."
        f" {len(commands) - len(changed)} had passed before with the same inputs."
    )
    return 0 if commands and not failures else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2])))
