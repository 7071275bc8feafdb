"""The GPU check's own machinery, on the doubles. It says nothing of any real card."""

import os
import subprocess
import sys

from tests.harness import REFERENCE, json_lines


def check(programs, *arguments, **variables):
    command = [sys.executable, "-m", "bench.gpu_check", programs, "--tiny", *arguments]
    return subprocess.run(
        command,
        cwd=REFERENCE.parents[1],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )


def test_rows_are_picked_by_name_and_written_as_they_end(doubled, tmp_path):
    """An installed package called `tests` or `bench` does not hide ours."""
    for package in ("tests", "bench"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
    names = [
        "speed-gpt2-124m",
        "fused-beside-chunked",
        "same-bits",
        "kill-and-recover",
        "kill-and-heal",
        "nccl-data-2",
        "nccl-kill-and-heal",
        "guard-diagnoses",
    ]
    out = tmp_path / "results.jsonl"
    done = check(doubled, *reversed(names), "--out", out, DOUBLE_GPUS="1", PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    assert [(row["row"], row["verdict"]) for row in json_lines(out.read_text())] == [
        (name, "passed") for name in names
    ]


def test_a_row_that_hangs_ends_at_its_deadline_and_the_rest_are_not_run(doubled):
    done = check(doubled, "case-data-2", "scan-*", "--seconds=6", DOUBLE_FAULT="hang")
    assert done.returncode == 1
    assert "no result in 6 s" in done.stdout
    assert "0 passed, 1 failed, 0 skipped, 1 not run" in done.stdout
