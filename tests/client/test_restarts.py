"""Coordinators and ranks that die, hang and come again."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from lockstep.torch import GradScaler, RunError
from tests.client.ranks import (
    PATIENCE,
    Classifier,
    Ranks,
    loss_of,
    model_under,
    outcomes,
    results,
    step_with,
    weights_of,
)
from tests.harness import Run, lockstep, program_of, wait_until

TOP = Path(__file__).parents[2]
EXAMPLE = TOP / "examples/pytorch/plain.py"
ENVIRONMENT = os.environ | {"PYTHONPATH": str(TOP / "python"), "OMP_NUM_THREADS": "1"}
RULES = {"init_scale": 2.0**19, "growth_interval": 3}


def rows_of(run):
    return [row | {"seconds": None} for row in run.history()]


def status_of(run):
    return json.loads(lockstep("status", "--run-dir", run.folder, "--json").stdout)


def train(rank, steps, before_step=lambda step: None, saved=None, **venue):
    """Returns the weights, and the scaler's state after each step."""
    model = model_under("ddp" if dist.is_initialized() else "alone")
    scaler = GradScaler("cpu", **RULES, model=model, clip_norm=0.5, **venue)
    if saved:
        scaler.load_state_dict(saved)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    states = {}
    for step in steps:
        before_step(step)
        step_with(scaler, optimizer, loss_of(model, step, rank, torch.float16))
        states[step] = scaler.state_dict()
    return weights_of(model), states


def test_a_hosted_coordinator_that_is_killed_costs_nothing(run):
    killed = []

    def kill_at(step):
        if step in (3, 4, 15):
            killed.append(run.endpoints()["pid"])
            os.kill(killed[-1], signal.SIGKILL if step < 15 else signal.SIGTERM)

    calm = Run(run.folder.with_name("calm"))

    def rank_main(rank):
        struck, _ = train(rank, range(20), kill_at if rank == 1 else bool, run_dir=run.folder)
        return struck == train(rank, range(20), run_dir=calm.folder)[0], len(set(killed))

    assert results(rank_main, 2) == [(True, 0), (True, 3)]
    assert rows_of(run) == rows_of(calm)
    assert not run.events("recovery") + run.events("loss")
    assert status_of(run)["state"] == "done"
    assert not (run.folder / "endpoints.json").exists()


def test_a_coordinator_on_its_own_may_be_killed_at_any_moment(run, coordinator):
    calm = Run(run.folder.with_name("calm"))
    steps = range(400)
    process = coordinator(2)
    with Ranks(lambda rank: train(rank, steps, coordinator=run.address)[0], 2) as ranks:
        for step in (20, 100, 180):
            run.wait_for_step(step)
            process.kill()
            assert len(run.history()) < len(steps)
            process = coordinator(2)
        struck = [ranks.result(0), ranks.result(1)]
    assert struck == results(lambda rank: train(rank, steps, run_dir=calm.folder)[0], 2)
    assert rows_of(run) == rows_of(calm)


def test_a_loaded_state_takes_the_record_back_and_none_lets_it_go_on(run):
    ((_, states),) = results(lambda _: train(0, range(1, 11), run_dir=run.folder))
    first = rows_of(run)
    assert states[6]["scale"] != states[10]["scale"]

    results(lambda _: train(0, [7], saved=states[6], run_dir=run.folder))
    assert rows_of(run)[:-1] == first[:6]
    assert rows_of(run)[-1]["loss_scale"] == states[6]["scale"]
    assert run.recoveries() == [("resume", 4)]

    # The record no longer has step 10, so it has a gap.
    ((_, later),) = results(lambda _: train(0, [11], saved=states[10], run_dir=run.folder))
    results(lambda _: train(0, [12], run_dir=run.folder))
    rows = run.history()
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6, 7, 11, 12]
    assert [row["loss_scale"] for row in rows[-2:]] == [states[10]["scale"], later[11]["scale"]]
    lockstep("history", run.folder, "--plot", run.folder / "plot.svg")


def test_a_state_from_before_the_first_step_takes_the_record_back_to_its_start(run):
    saved = GradScaler("cpu", **RULES, run_dir=run.folder).state_dict()
    results(lambda _: train(0, range(8), run_dir=run.folder))
    first = rows_of(run)
    results(lambda _: train(0, range(5), saved=saved, run_dir=run.folder))
    assert rows_of(run) == first[:5]


def test_another_runs_state_begins_a_new_record_and_is_refused_by_an_old_one(run):
    new, old = Run(run.folder.with_name("new")), Run(run.folder.with_name("old"))
    ((_, states),) = results(lambda _: train(0, range(1, 6), run_dir=run.folder))
    for _ in range(2):
        results(lambda _: train(0, [6, 7], saved=states[5], run_dir=new.folder))
        assert [row["step"] for row in new.history()] == [6, 7]

    results(lambda _: train(0, range(8), run_dir=old.folder))
    before = rows_of(old)
    (error,) = outcomes(lambda _: train(0, [6], saved=states[5], run_dir=old.folder))
    assert f"is of run {states[5]['run_id']}" in str(error)
    assert rows_of(old) == before


def test_a_state_that_is_loaded_in_mid_run_rewinds_all_ranks(run):
    def rank_main(rank):
        model = model_under("ddp")
        scaler = GradScaler("cpu", model=model, growth_interval=2, run_dir=run.folder)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(9):
            if step == 3:
                saved = scaler.state_dict()
            if step == 7:
                scaler.load_state_dict(saved)
            step_with(scaler, optimizer, loss_of(model, step, rank))

    results(rank_main, 2)
    assert [row["loss_scale"] / 65536 for row in run.history()] == [1, 1, 2, 2, 4]


def test_torchrun_restarts_a_killed_rank_and_the_record_goes_on_from_the_checkpoint(run, spawn):
    def torchrun(folder):
        launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        flags = [EXAMPLE, "--run-dir", folder, "--steps=100"]
        return spawn(sys.executable, *launcher, "--max-restarts=2", *flags, env=ENVIRONMENT)

    calm = Run(run.folder.with_name("calm"))
    job = torchrun(run.folder)
    run.wait_for_step(24)
    os.kill(status_of(run)["ranks"][1]["pid"], signal.SIGKILL)
    for process in (job, torchrun(calm.folder)):
        try:
            log = process.communicate(timeout=PATIENCE)[1]
        finally:
            process.terminate()  # Only then does torchrun end its ranks.
            process.wait()
        assert process.returncode == 0, log

    assert rows_of(run) == rows_of(calm)
    assert not rows_of(run)[0]["applied"]
    (lost,), (recovery,) = run.events("loss"), run.events("recovery")
    assert (lost["rank"], recovery["cause"], recovery["source"]) == (1, "worker_lost", "checkpoint")
    assert recovery["step"] % 20 == 0
    assert recovery["steps_redone"] == lost["step"] - recovery["step"]


@pytest.mark.parametrize(
    ("fault", "how"),
    [
        ("hangs", "did not vote in 1s"),
        ("is killed", "exited without finishing"),
        ("finishes", "finished, while other ranks went on"),
        ("loses its relay", "fell silent"),
    ],
)
def test_a_rank_that_never_votes_is_named_and_the_others_get_an_error(run, fault, how):
    limits = {
        "faults.step_timeout": "1s" if fault == "hangs" else "1m",
        "faults.heartbeat_timeout": "2s",
    }

    def rank_main(rank):
        model = Classifier()
        scaler = GradScaler("cpu", model=model, settings=limits, run_dir=run.folder)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step_with(scaler, optimizer, loss_of(model, 0))
        dist.barrier()
        if rank == 1:
            if fault == "is killed":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "finishes":
                scaler.close()
            if fault == "loses its relay":
                children = Path(f"/proc/self/task/{os.getpid()}/children").read_text()
                os.kill(int(children), signal.SIGKILL)
            time.sleep(300)
        step_with(scaler, optimizer, loss_of(model, 1))

    with Ranks(rank_main, 3) as ranks:
        for error in (ranks.result(0), ranks.result(2)):
            assert isinstance(error, RunError)
            assert f"after step 1, rank 1 (pid {ranks.processes[1].pid} on " in str(error)
            assert how in str(error)
    assert [event["rank"] for event in run.events("loss")] == [1]


def test_a_kept_graph_does_not_keep_an_old_scaler_in_the_folder(run):
    def rank_main(_):
        for _cell in range(2):
            scaler = GradScaler("cpu", run_dir=run.folder)
            kept = scaler.scale(torch.ones(1, requires_grad=True))
        return kept.item()

    assert results(rank_main) == [65536]


def test_a_rank_that_holds_the_others_in_their_backward_pass_is_named(run):
    def rank_main(rank):
        def wait_to_be_named(step):
            if (rank, step) == (1, 3):
                wait_until(lambda: run.events("loss"))

        limits = {"faults.step_timeout": "2s"}
        train(rank, range(5), wait_to_be_named, settings=limits, run_dir=run.folder)

    results(rank_main, 2)
    (named,) = run.events("loss")
    assert named["rank"] == 1
    assert "did not begin the backward pass of step 4" in named["message"]
    assert len(run.history()) == 5


def test_time_between_steps_and_a_busy_interpreter_are_no_failure(run):
    def hold_the_gil(step):
        if step == 1:
            ctypes.PyDLL(None).sleep(3)

    limits = {"faults.step_timeout": "1s", "faults.heartbeat_timeout": "2s"}
    results(lambda _: train(0, range(3), hold_the_gil, settings=limits, run_dir=run.folder))
    assert len(run.history()) == 3


def test_forked_loader_workers_work_and_do_not_hide_a_death(run, coordinator):
    coordinator(1)

    def rank_main(_):
        model = Classifier()
        scaler = GradScaler("cpu", model=model, coordinator=run.address)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader = torch.utils.data.DataLoader(
            range(4), num_workers=2, multiprocessing_context="fork"
        )
        for _epoch in range(3):
            for index in loader:
                step_with(scaler, optimizer, loss_of(model, int(index)))
        assert "grpc" not in Path("/proc/self/maps").read_text()
        if (child := os.fork()) == 0:
            time.sleep(120)
        run.folder.with_name("child").write_text(str(child))
        os.kill(os.getpid(), signal.SIGKILL)

    with Ranks(rank_main, 1):
        wait_until(run.folder.with_name("child").exists)
        try:
            (lost,) = wait_until(lambda: run.events("loss"), 20)
        finally:
            os.kill(int(run.folder.with_name("child").read_text()), signal.SIGKILL)
    assert (lost["step"], lost["cause"]) == (12, "worker_lost")


def test_an_uncaught_exception_is_recorded_as_a_loss_and_leaves_no_process(run):
    program = (
        "import sys, torch, lockstep.torch, pathlib\n"
        "scaler = lockstep.torch.GradScaler('cpu', run_dir=sys.argv[1])\n"
        "scaler.scale(torch.ones(1))\n"
        "print(pathlib.Path(sys.argv[1], 'endpoints.json').read_text())\n"
        "raise KeyError"
    )
    command = [sys.executable, "-c", program, run.folder]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert program_of(json.loads(done.stdout)["pid"]) is None
    assert [event["cause"] for event in run.events("loss")] == ["worker_lost"]


def test_ranks_on_two_hosts_meet_in_a_run_folder_over_tls(run, network):
    hosts = [network.hub, network.add("other")]
    meeting = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [*host.enter, sys.executable, EXAMPLE, "--run-dir", run.folder, "--steps=100000"],
            env=ENVIRONMENT | meeting | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "wire"},
        )
        for rank, host in enumerate(hosts)
    ]
    try:
        run.wait_for_step(3)
        port = run.endpoints()["listen"].rpartition(":")[2]
        status = [os.environ["LOCKSTEP_BIN"] + "/lockstep", "status", "--json"]
        shown = subprocess.check_output([*hosts[0].enter, *status, "--run-dir", run.folder])
        assert [rank["host"] for rank in json.loads(shown)["ranks"]] == ["hub", "other"]
        stranger = [*hosts[1].enter, *status, "--coordinator", f"{hosts[0].address}:{port}"]
        assert subprocess.run(stranger, capture_output=True, check=False).returncode != 0
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    wait_until(lambda: not (run.folder / "relay-credentials").exists())
