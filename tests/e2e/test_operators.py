"""status, explain, pause, resume, checkpoint, stop, doctor and the plot."""

import json
import os
import signal
import time
from collections import Counter
from xml.etree import ElementTree

import pytest
from safetensors.numpy import load_file

from tests.harness import (
    REFERENCE,
    Run,
    children_of,
    free_address,
    json_lines,
    lockstep,
    wait_until,
)

JOB = [
    "steps=1000000",
    "parallel.data=2",
    "optimizer.schedule=constant",
    "checkpoint.every_steps=0",
]


def ask(run, *words, expect=0):
    return json.loads(lockstep(*words, "--run-dir", run.folder, "--json", expect=expect).stdout)


def test_commands_hold_save_and_end_a_run_and_change_no_bit(run, spawn, tmp_path):
    train = spawn("lockstep", *run.arguments(*JOB))
    run.wait_for_step(6)
    watch = spawn("lockstep", "status", "--watch", "--json", "--run-dir", run.folder, stdout=-1)
    saved = ask(run, "checkpoint")
    assert (saved["state"], saved["next"]) == ("training", "Nothing.")
    assert saved["last_checkpoint"]["step"] >= 6

    paused = ask(run, "pause")
    assert (paused["state"], paused["last_checkpoint"]["step"]) == ("paused", paused["step"])
    os.kill(next(iter(children_of(train))), signal.SIGKILL)
    wait_until(run.recoveries)
    assert ask(run, "status")["state"] == "paused"
    assert len(run.history()) == paused["step"]
    ask(run, "resume")
    run.wait_for_step(paused["step"] + 3)

    stopped = ask(run, "stop")
    assert (stopped["state"], train.wait(30)) == ("stopped", 0)
    assert json_lines(watch.communicate(timeout=30)[0])[-1]["state"] == "stopped"
    assert "the run has ended" in lockstep("pause", "--run-dir", run.folder, expect=2).stderr
    steps = f"steps={stopped['step'] + 2}"
    assert run.train(*JOB, steps).bits() == Run(tmp_path / "calm").train(*JOB, steps).bits()
    assert {redone for _, redone in run.recoveries()} == {0}


def test_status_says_who_is_missing_and_in_which_phase(run, spawn):
    address = free_address()
    coordinator = spawn(
        "lockstep-coordinator",
        *run.coordinator_arguments(address, *JOB, "faults.heartbeat_timeout=6s"),
    )
    run.endpoints()
    spawn("lockstep-worker", "--coordinator", address)
    wait_until(lambda: "Start 1 more" in ask(run, "status")["next"])
    assert "nothing to save" in lockstep("checkpoint", "--coordinator", address, expect=1).stderr
    frozen = spawn("lockstep-worker", "--coordinator", address)
    wait_until(
        lambda: (
            len(ranks := ask(run, "status")["ranks"]) == 2 and all(rank["step"] for rank in ranks)
        )
    )
    frozen.send_signal(signal.SIGSTOP)
    wait_until(lambda: ask(run, "status")["workers_missing"])
    screen = lockstep("status", "--coordinator", address).stdout
    (line,) = (line for line in screen.splitlines() if "MISSING" in line)
    assert f"pid {frozen.pid} " in line
    assert len(screen.splitlines()) <= 24
    assert "last seen" in wait_until(lambda: ask(run, "status")["detail"])
    coordinator.kill()
    assert wait_until(lambda: ask(run, "status")["state"] == "not_running")


def test_a_rank_that_waits_for_a_slow_one_does_not_look_slow(run, spawn):
    train = spawn("lockstep", *run.arguments(*JOB, "batch={global: 512, micro: 8}"))
    run.wait_for_step(2)
    slow = ask(run, "status")["ranks"][1]["pid"]
    assert slow in children_of(train)

    def times_of_a_stalled_step():
        os.kill(slow, signal.SIGSTOP)
        ask(run, "pause", "--wait=0s")
        time.sleep(1.5)
        os.kill(slow, signal.SIGCONT)
        times = [rank["compute_seconds"] for rank in ask(run, "pause")["ranks"]]
        ask(run, "resume")
        return times[1] >= 1.5 and times

    assert wait_until(times_of_a_stalled_step)[0] < 1


def test_explain_names_the_value_the_largest_tensors_and_the_samples(run):
    name = "transformer.h.1.ln_1.bias"
    drills = [
        {"step": 2, "rank": 3, "tensor": name, "value": "nan"},
        {"step": 3, "rank": 0, "tensor": name},
    ]
    run.train(
        "parallel={tensor: 2, data: 2}",
        "optimizer={betas: [0, 0], clip_norm: 0}",
        "checkpoint.every_steps=1",
        "steps=3",
        f"inject={json.dumps(drills)}",
    )
    assert ask(run, "explain", "2")["origins"] == [{"rank": 3, "tensor": name, "value": "nan"}]
    assert f"rank 0    inf in {name}" in lockstep("explain", "3", "--run-dir", run.folder).stdout
    samples = ask(run, "explain", "2")["samples"]
    assert [(one["first_token"], one["data_rank"]) for one in samples] == [
        (24 * (8 + i), i // 4) for i in range(8)
    ]
    assert {one["file"] for one in samples} == {str(REFERENCE.resolve() / "words.txt")}

    # With betas of 0, the second moment is the squared gradient.
    squares = Counter()
    for shard in run.checkpoints()[0].glob("*.safetensors"):
        squares.update(
            {
                key[2:].split("@")[0]: piece.sum()
                for key, piece in load_file(shard).items()
                if key.startswith("v/")
            }
        )
    first = ask(run, "explain", "1")["largest"][0]
    assert (first["tensor"], first["norm"] ** 2) == pytest.approx(
        squares.most_common(1)[0], rel=1e-4
    )
    assert "no step 4" in lockstep("explain", "4", "--run-dir", run.folder, expect=2).stderr


def test_doctor_fails_only_for_what_was_asked_of_the_host(run, tmp_path, monkeypatch):
    def results(*flags, expect):
        return {one["check"]: one["result"] for one in ask(run, "doctor", *flags, expect=expect)}

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run.train("steps=1")
    found = results(expect=0)
    assert set(found) == {"driver", "nccl", "cudnn", "shm", "run-dir", "coordinator"}
    assert (found["driver"], found["coordinator"]) == ("warning", "ok")
    assert results("--gpu", expect=1)["driver"] == "failed"
    assert results("--checkpoint-dir", run.job, expect=1)["checkpoint-dir"] == "failed"
    assert (
        "nothing listens there"
        in lockstep(
            "doctor", "--coordinator", free_address(), "--checkpoint-dir", tmp_path, expect=1
        ).stdout
    )


def test_the_plot_has_each_series_and_marks_each_skip(run, tmp_path):
    rows = run.train("precision=fp16", "loss_scale.initial=4194304").history()
    lockstep("history", run.folder, "--plot", tmp_path / "run.svg")
    svg = ElementTree.parse(tmp_path / "run.svg")
    loss, scale, norm = (line.get("points").split() for line in svg.findall("{*}polyline"))
    updates = sum(row["applied"] for row in rows)
    assert (len(loss), len(scale), len(norm), len(svg.findall("{*}circle"))) == (
        14,
        14,
        updates,
        14 - updates,
    )
    heights = [float(point.split(",")[1]) for point in loss]
    assert heights.index(max(heights)) == min(range(14), key=lambda step: rows[step]["loss"])
