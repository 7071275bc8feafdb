"""Finds Lockstep's compiled programs."""

import os
import shutil
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent


def own_folder() -> Path:
    """Returns the folder for the programs that came with this package. It may not exist."""
    if PACKAGE.match("share/lockstep/python/lockstep"):  # ./dev install PREFIX
        return PACKAGE.parents[3] / "bin"
    if PACKAGE.match("python/lockstep") and (PACKAGE.parents[1] / "WORKSPACE").exists():
        return PACKAGE.parents[1] / "bazel-bin/bin"  # A checkout, after ./dev build
    return PACKAGE / "prefix/bin"  # A wheel


def find(name: str) -> Path:
    """Returns the program in $LOCKSTEP_BIN, or else the package's own, or else the one on PATH.

    If LOCKSTEP_BIN is set, no other folder is tried, so that a typing error does not go unseen.
    """
    if chosen := os.environ.get("LOCKSTEP_BIN"):
        found = shutil.which(Path(chosen, name).absolute())
        remedy = f"LOCKSTEP_BIN is {chosen}. Name the folder that has it, or unset the variable."
    else:
        found = shutil.which(own_folder() / name) or shutil.which(name)
        remedy = "Install the lockstep-train wheel, or set LOCKSTEP_BIN to the folder that has it."
    if found is None:
        raise FileNotFoundError(f"cannot find the program {name}. {remedy}")
    return Path(found).absolute()
