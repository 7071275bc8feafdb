"""Hatchling's hook, which adds the compiled programs to the wheel and gives it its platform tag."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# pip isolates a build with PYTHONPATH, and the user's settings say where and what to install. ./dev
# runs other Pythons and pips for its toolchain, and only the way to the index is meant for those.
OUTER_VARIABLES = (
    "PYTHON",
    "_PIP_",
    "PIP_BUILD_",
    "PIP_CONSTRAINT",
    "PIP_PREFIX",
    "PIP_PYTHON",
    "PIP_REQUIRE",
    "PIP_ROOT",
    "PIP_TARGET",
    "PIP_USER",
)


class ProgramsHook(BuildHookInterface):  # type: ignore[misc]  # The linters lack hatchling.
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # Its commands run what `./dev build` has built.
            return
        # `./dev package` has assembled the programs already. pip comes here first.
        folder = Path(os.environ.get("LOCKSTEP_WHEEL_PROGRAMS") or self.build_programs())
        build_data["force_include"][str(folder / "prefix")] = "lockstep/prefix"
        build_data["pure_python"] = False
        # The programs do not link Python, so one wheel serves every version of it.
        build_data["tag"] = "py3-none-" + (folder / "platform").read_text().strip()

    def build_programs(self) -> str:
        # The folder must outlast this call. Python removes it at exit, also after a failure.
        self.scratch = tempfile.TemporaryDirectory(prefix="lockstep-wheel-")
        variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(OUTER_VARIABLES)
        }
        command = [str(Path(self.root, "dev")), "package-programs", self.scratch.name]
        dev = subprocess.Popen(command, env=variables)
        try:
            dev.wait()
        finally:
            dev.wait()  # After Ctrl-C, run() would kill ./dev before it has removed Bazel's files.
        if dev.returncode != 0:
            raise SystemExit("./dev could not build Lockstep's programs. Its output is above.")
        return self.scratch.name
