"""Starting, watching and stopping the daemons."""

import contextlib
import os
import pty
import re
import signal

import pytest

from tests.harness import (
    REFERENCE,
    assert_matches_case,
    children_of,
    free_address,
    program_of,
    wait_until,
)

ENDLESS = ["steps=1000000", "parallel={tensor: 2, data: 2}", "faults.heartbeat_timeout=2s"]
ENDLESS += ["faults.coordinator_outage=4s", "faults.max_restarts=0"]


@pytest.fixture
def live(run, spawn):
    train = spawn("lockstep", *run.arguments(*ENDLESS))
    run.wait_for_step(6)
    return train


def test_the_daemons_start_in_any_order_and_exit_with_the_run(run, spawn):
    address = free_address()
    workers = [spawn("lockstep-worker", "--coordinator", address) for _ in range(2)]
    coordinator = spawn(
        "lockstep-coordinator", *run.coordinator_arguments(address, "parallel.tensor=2")
    )
    assert [process.wait(60) for process in (coordinator, *workers)] == [0, 0, 0]
    assert_matches_case(run, REFERENCE / "gpt2", "fp32")


@pytest.mark.parametrize("program", ["lockstep", "lockstep-coordinator", "lockstep-worker"])
@pytest.mark.parametrize(("flag", "code"), [("--help", 0), ("--no-such-flag", 2)])
def test_no_library_is_torn_down_at_exit(spawn, program, flag, code):
    """A thread that still uses one would crash the process, though too seldom for a test to see."""
    process = spawn(program, flag, env=os.environ | {"LD_DEBUG": "libs"})
    loader_calls = set(re.findall(r"calling (init|fini): ", process.communicate(timeout=30)[1]))
    assert (process.returncode, loader_calls) == (code, {"init"})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_train_leaves_no_process(live, number):
    children = children_of(live)
    assert len(children) == 5
    (os.killpg if number == signal.SIGINT else os.kill)(live.pid, number)
    assert live.wait(30) == (-number if number == signal.SIGKILL else 1)
    wait_until(lambda: not any(map(program_of, children)), seconds=5)


@pytest.mark.parametrize(
    ("victim", "number", "message"),
    [
        (2, signal.SIGKILL, r"worker rank \d \(pid {pid} on .*\) is gone"),
        (3, signal.SIGSTOP, r"worker rank \d \(pid {pid} on .*\) has been silent for 2s"),
        (0, signal.SIGKILL, r"lockstep-coordinator \(pid {pid}\) died of signal 9"),
        (0, signal.SIGSTOP, r"lockstep-coordinator \(pid {pid}\), which has hung for 2s"),
    ],
)
def test_with_no_restarts_left_a_dead_process_ends_the_run_with_its_name(
    live, victim, number, message
):
    children = list(children_of(live))
    os.kill(children[victim], number)
    errors = live.communicate(timeout=30)[1]
    assert live.returncode == 1
    assert re.search(message.format(pid=children[victim]), errors), errors
    assert not any(map(program_of, children))


def test_a_worker_says_that_no_coordinator_came(spawn):
    worker = spawn("lockstep-worker", "--coordinator", free_address(), "--connect-timeout", "200ms")
    assert "no coordinator answered" in worker.communicate(timeout=30)[1]
    assert worker.returncode == 1


@pytest.mark.usefixtures("live")
def test_metrics_show_the_run_and_every_label_from_the_start(run):
    metrics = run.metrics()

    def labelled(family):
        return {
            name.split('"')[1]: value for name, value in metrics.items() if family + "{" in name
        }

    assert labelled("steps_skipped_total") == {
        "gradient_overflow": 1,
        "nonfinite_loss": 0,
        "reduction_overflow": 0,
        "no_tokens": 0,
        "spike": 0,
    }
    assert labelled("nonfinite_origin_total") == {"0": 1, "1": 0, "2": 0, "3": 0}
    assert set(labelled("recoveries_total").values()) == {0}
    assert (metrics["workers_connected"], metrics["loss_scale"], metrics["growth_tracker"]) == (
        4,
        1,
        0,
    )
    assert min(metrics["step"], metrics["decision_seconds_count"] + 1) >= 6
    assert metrics["steps_applied_total"] >= 5
    assert metrics["tokens_total"] >= 6 * 8 * 24
    rows = run.history()
    for name in ("loss", "grad_norm", "clip_coefficient", "learning_rate"):
        assert pytest.approx(metrics[name], rel=1e-12) in [row[name] for row in rows]


def test_a_terminal_gets_a_live_line_and_a_log_gets_plain_ones(run, spawn, tmp_path):
    status = r"step +\d+/\d+  loss [\d.]+  scale 1  skips \d  \d+ tokens/s  0:\d\d left"
    log = run.train().result.stdout
    assert re.search(status + "\n", log)
    assert "skipped at scale 1: gradient_overflow, first seen on rank 0" in log
    assert "\x1b" not in log

    screen, terminal = pty.openpty()
    arguments = ["train", run.job, "--run-dir", tmp_path / "again"]
    spawn("lockstep", *arguments, stdout=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # How a terminal says that its last writer has gone.
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert re.search("\r" + status + "\x1b\\[K", shown.decode())
