"""The commands that the README gives a new user, and the caches that keep CI short."""

import os
import re
import subprocess
from pathlib import Path

from tests.harness import Run
from tools import clang_tidy

TOP = Path(__file__).parents[2]


def test_the_demo_learns_through_real_overflows_a_bad_batch_and_a_glitch(tmp_path):
    job = TOP / "examples/demo/job.yaml"
    rows = Run(tmp_path, job).train("steps=350", "parallel={tensor: 1, data: 1}").history()
    found = {row["step"]: row["diagnosis"] for row in rows if "diagnosis" in row}
    assert found == {244: "data", 350: "glitch"}
    assert rows[0]["reason"] == "gradient_overflow"
    assert sum(row["applied"] for row in rows[50:100]) >= 48
    assert rows[-1]["loss"] < 0.7 * rows[0]["loss"]


def test_an_installation_needs_only_itself_and_the_c_and_cuda_libraries(tokenized, tmp_path):
    subprocess.run([TOP / "dev", "install", "first"], cwd=tmp_path, check=True, capture_output=True)
    prefix = (tmp_path / "first").rename(tmp_path / "moved here")
    toolkit = os.environ.get("LOCKSTEP_CUDA_ROOT") or "/lib"
    for program in (prefix / "bin").iterdir():
        for line in subprocess.check_output(["ldd", program], text=True).splitlines():
            path = line.partition(" => ")[2]
            assert not path or path.startswith((str(prefix), "/lib", "/usr/lib", toolkit)), line
    run = Run(tmp_path / "run", tokenized.parent / "job.json")
    subprocess.run([prefix / "bin/lockstep", *run.arguments("parallel.data=2")], check=True, env={})
    assert len(run.history()) == 14


class Stages:
    """A script with one cached stage, which passes if the file `input` holds "good"."""

    SCRIPT = """
        set -euo pipefail
        source "$0"
        cache=cache
        inputs() { echo input; }
        check() { echo ran; grep -q good input; eval "$AFTERWARDS"; }
        begin_stages
        stage "the check" unless_passed inputs check
    """

    def __init__(self, folder):
        self.folder = folder

    def run(self, text, **variables):
        """Returns the exit code, and whether the check ran."""
        (self.folder / "input").write_text(text)
        done = subprocess.run(
            ["bash", "-c", self.SCRIPT, TOP / "tools/stages.sh"],
            cwd=self.folder,
            env={"PATH": os.environ["PATH"], "AFTERWARDS": ""} | variables,
            capture_output=True,
            text=True,
            check=False,
        )
        self.table = done.stdout.partition("Result\n")[2]
        return done.returncode, "\nran\n" in done.stdout


def test_a_stage_that_passed_is_skipped_until_an_input_or_a_setting_changes(tmp_path):
    stages = Stages(tmp_path)
    assert stages.run("good") == (0, True)
    assert re.match(r"the check +\d+:\d\d +passed\ntotal", stages.table)
    assert stages.run("good") == (0, False)
    assert "not run" in stages.table
    assert stages.run("good too") == (0, True)
    assert stages.run("good", LOCKSTEP_FAULTS="200") == (0, True)
    assert stages.run("good", LOCKSTEP_RERUN="1") == (0, True)


def test_a_stage_is_not_skipped_after_a_failure_or_an_edit_while_it_ran(tmp_path):
    stages = Stages(tmp_path)
    assert stages.run("bad") == stages.run("bad") == (1, True)
    assert re.match(r"the check +\d+:\d\d +FAILED\ntotal", stages.table)
    assert stages.run("good", AFTERWARDS="echo edited >input") == (0, True)
    assert stages.run("good") == (0, True)
    assert stages.run("good", LOCKSTEP_RERUN="1", AFTERWARDS="false") == (1, True)
    assert stages.run("good") == (0, True)


def test_clang_tidy_checks_a_file_again_when_a_header_that_it_reaches_changes(
    tmp_path, monkeypatch
):
    files = {
        "a/source.cc": '#include "a/direct.h"\n#define AGAIN "a/by_macro.h"\n',
        "a/direct.h": '#ifdef NEVER\n#  include "beside.h"\n#endif\n#include <generated.h>\n',
        "a/beside.h": '#include "a/direct.h"\n',
        "a/by_macro.h": "",
        "out/generated.h": "",
        "forced.h": "",
        ".clang-tidy": "",
        "a/unrelated.h": "",
    }
    monkeypatch.chdir(tmp_path)
    for variable in clang_tidy.TOOLCHAIN_VARIABLES:
        monkeypatch.setenv(variable, "toolchain")
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    command = ["g++", "-iquote", ".", "-isystem", "out", "-includeforced.h"]
    for name, text in files.items():
        before = clang_tidy.fingerprint("a/source.cc", command)
        Path(name).write_text(text + "// Edited.\n")
        changed = clang_tidy.fingerprint("a/source.cc", command) != before
        assert changed == (name != "a/unrelated.h"), name
