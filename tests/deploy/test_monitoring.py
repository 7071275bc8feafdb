"""The metrics, the dashboard and the alerts, against a real Prometheus."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from urllib.parse import urlencode

import pytest
import yaml

from tests.deploy.cluster import CHART, TOP, call
from tests.harness import children_of, free_address, http_get, lockstep, wait_until

DASHBOARD = CHART / "files/dashboard.json"
ALERTS = CHART / "files/alerts.yaml"
ALERT_CASES = TOP / "tests/deploy/alerts_test.yaml"
# The counter that each panel or annotation shows, and the label that it is split by.
GUARD_COUNTERS = {
    "Suspicious steps": ("lockstep_suspicious_steps_total", None),
    "Diagnoses": ("lockstep_diagnoses_total", "diagnosis"),
    "Rollbacks": ("lockstep_rollbacks_total", None),
}
COUNTERS = GUARD_COUNTERS | {
    "Skips by reason": ("lockstep_steps_skipped_total", "reason"),
    "Overflow origin by rank": ("lockstep_nonfinite_origin_total", "rank"),
    "Recoveries": ("lockstep_recoveries_total", "cause"),
}


def test_the_dashboard_is_what_the_sdk_writes():
    assert call(sys.executable, TOP / "deploy/dashboard.py").stdout == DASHBOARD.read_text(), (
        "run ./dev dashboard"
    )


def with_variables(expression, interval):
    for variable, value in {
        "$run": "lockstep",
        "$__rate_interval": "5s",
        "$__range": "1h",
        "$__interval": interval,
    }.items():
        expression = expression.replace(variable, value)
    return expression


def counting_queries():
    """The queries that count events, by the title of their panel or annotation."""
    board = json.loads(DASHBOARD.read_text())
    queries = {panel["title"]: panel["targets"][0]["expr"] for panel in board["panels"]}
    queries |= {one["name"]: one["expr"] for one in board["annotations"]["list"]}
    return {name: queries[name] for name in COUNTERS}


class Prometheus:
    """A server that scrapes `self.target` four times a second, and evaluates the alerts."""

    def __init__(self, spawn, folder):
        self.target, self.address = free_address(), free_address()
        self.started = int(time.time())
        config = yaml.safe_load((TOP / "deploy/compose/prometheus.yaml").read_text())
        config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "1s"}
        config["scrape_configs"][0]["static_configs"][0]["targets"] = [self.target]
        (folder / "prometheus.yaml").write_text(json.dumps(config))
        shutil.copy(ALERTS, folder)
        spawn(
            shutil.which("prometheus"),
            f"--config.file={folder}/prometheus.yaml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={self.address}",
        )

    def ask(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urlencode(parameters)}"
        return json.loads(http_get(url))["data"]

    def values(self, expression):
        """The finite values now, or at every point so far if it compares each with the last."""
        query = with_variables(expression, "1s")
        try:
            if "$__interval" in expression:
                span = {"start": self.started, "end": time.time(), "step": "1s"}
                series = self.ask("query_range", query=query, **span)["result"]
                points = [point for one in series for point in one["values"]]
            else:
                series = self.ask("query", query=query, time=time.time())["result"]
                points = [one["value"] for one in series]
        except OSError:
            return []
        return [value for _, text in points if math.isfinite(value := float(text))]


def test_every_dashboard_query_has_data_from_a_live_run(run, spawn, tmp_path):
    prometheus = Prometheus(spawn, tmp_path)
    metrics, ask, values = prometheus.target, prometheus.ask, prometheus.values
    job = [
        "steps=1000000",
        "parallel.data=2",
        "precision=fp16",
        "loss_scale.growth_interval=10",
        "checkpoint.every_steps=50",
    ]
    job += ["guard.probe_every_steps=10"]
    job += ["data.validation=../words.txt", "validation={every_steps: 40, batches: 1}"]
    train = spawn("lockstep", *run.arguments(*job), "--metrics-listen", metrics)

    def wait_for_data(expression):
        print(expression)
        enough = len if "clamp_min" in expression else any  # No worker is missing.
        wait_until(lambda: enough(values(expression)), 20)

    wait_until(lambda: values("lockstep_checkpoint_step > 0"))
    wait_until(lambda: values("lockstep_step offset 1s"))  # A count needs a point before it.
    os.kill(list(children_of(train))[1], signal.SIGKILL)
    wait_until(lambda: run.events("recovery"))

    board = json.loads(DASHBOARD.read_text())
    queries = [target["expr"] for panel in board["panels"] for target in panel["targets"]]
    for expression in [*queries, *(one["expr"] for one in board["annotations"]["list"])]:
        # The guard finds nothing in this run, so its counts have a test of their own.
        if not any(counter in expression for counter, _ in GUARD_COUNTERS.values()):
            wait_for_data(expression)
    assert ask("label/job/values", **{"match[]": "lockstep_step"}) == ["lockstep"]
    assert min(values("lockstep_grad_norm_max - lockstep_grad_norm")) > 0

    (group,) = ask("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    assert not values('ALERTS{alertstate="firing"}')
    page = http_get(f"http://{metrics}/metrics")
    # These bits are powers of two, which promtool takes for an amount of data.
    call("promtool", "check", "metrics", input=page.replace("_headroom_bits", "_headroom"))
    used = {word for rule in group["rules"] for word in re.findall(r"lockstep_\w+", rule["query"])}
    assert used <= set(re.findall(r"(?m)^lockstep_\w+", page))


def test_the_bars_add_up_to_the_record_across_a_restart_of_the_coordinator(
    endless, spawn, tmp_path
):
    prometheus, address = Prometheus(spawn, tmp_path), free_address()
    arguments = endless.coordinator_arguments(address, "loss_scale.growth_interval=3")
    arguments[arguments.index("--metrics-listen") + 1] = prometheus.target
    coordinator = spawn("lockstep-coordinator", *arguments)
    wait_until(lambda: prometheus.values("lockstep_step offset 1s"))
    for _ in range(2):
        spawn("lockstep-worker", "--coordinator", address, stderr=subprocess.DEVNULL)

    def skips_seen():
        return sum(prometheus.values("lockstep_steps_skipped_total"))

    before = wait_until(skips_seen)
    coordinator.kill()
    wait_until(
        lambda: prometheus.values("absent(lockstep_step offset 1s) and absent(lockstep_step)")
    )
    spawn("lockstep-coordinator", *arguments, stderr=subprocess.DEVNULL)
    wait_until(lambda: endless.events("recovery") and skips_seen() > before)
    lockstep("pause", "--coordinator", address)
    wait_until(lambda: prometheus.values('lockstep_state{state="paused"} offset 1s == 1'))

    metrics = endless.metrics()
    expected = {
        "Skips by reason": sum(not row["applied"] for row in endless.history()),
        "Overflow origin by rank": sum(
            count for name, count in metrics.items() if name.startswith("nonfinite_origin_total")
        ),
        "Recoveries": len(endless.events("recovery")),
    }
    for name, count in expected.items():
        bars = prometheus.values(counting_queries()[name])
        assert all(bar.is_integer() for bar in bars), name
        assert sum(bars) == count, name


def test_a_glitch_and_a_rollback_are_marked_and_no_counter_falls(endless, spawn, tmp_path):
    prometheus, address = Prometheus(spawn, tmp_path), free_address()
    job = [
        "guard={action: protect, window: 32}",
        "checkpoint.keep_every_steps=20",
        "inject=[{step: 40, rank: 1, value: glitch}, {step: 45, rank: 0, value: inf}]",
    ]
    arguments = endless.coordinator_arguments(address, *job)
    arguments[arguments.index("--metrics-listen") + 1] = prometheus.target
    spawn("lockstep-coordinator", *arguments)
    wait_until(lambda: prometheus.values("lockstep_step offset 1s"))
    for _ in range(2):
        spawn("lockstep-worker", "--coordinator", address, stderr=subprocess.DEVNULL)

    wait_until(lambda: prometheus.values('ALERTS{alertname="LockstepGlitch"}'))
    wait_until(lambda: prometheus.values("lockstep_step > 50"))
    lockstep("pause", "--coordinator", address)
    before = endless.metrics()
    lockstep("rollback", "30", "--coordinator", address)
    wait_until(lambda: prometheus.values("lockstep_rollbacks_total offset 1s == 1"))

    # Prometheus takes a counter that falls for a new one, and would count all its events again.
    after = endless.metrics()
    assert not [name for name in before if "_total" in name and after[name] < before[name]]
    for name in GUARD_COUNTERS:
        assert any(prometheus.values(counting_queries()[name])), name
    panels = json.loads(DASHBOARD.read_text())["panels"]
    (totals,) = (panel for panel in panels if panel["title"] == "The guard")
    for target in totals["targets"]:
        assert any(prometheus.values(target["expr"])), target["legendFormat"]


@pytest.mark.parametrize(
    ("samples", "counts"),
    [
        pytest.param(["0 0 1 1 3 3 3"], {2: 1, 4: 2}, id="steady"),
        pytest.param(["5 5 stale _ _ _ _ _ _ _ 7 7"], {10: 2}, id="a long outage"),
        pytest.param(["5 5 stale", "_ _ _ _ 6 6"], {4: 1}, id="a restart at another address"),
        pytest.param(["9 9 stale 2 3"], {3: 2, 4: 1}, id="a new run of the same name"),
        pytest.param(["9 9 stale", "_ _ _ 2 3"], {3: 2, 4: 1}, id="a new run at another address"),
        pytest.param(["_ _ 40 40 41"], {4: 1}, id="a run that is older than Prometheus"),
    ],
)
def test_each_event_is_counted_once_and_whole(tmp_path, samples, counts):
    """`samples` has a series for each address, a minute apart. `counts` is by the minute."""
    tests = []
    for name, expression in counting_queries().items():
        counter, label = COUNTERS[name]
        split = f', {label}="x"' if label else ""
        series = [
            {"series": f'{counter}{{job="lockstep", instance="{n}"{split}}}', "values": one}
            for n, one in enumerate(samples)
        ]
        checks = [
            {
                "expr": f"sum({with_variables(expression, '1m')}) or vector(0)",
                "eval_time": f"{minute}m",
                "exp_samples": [{"labels": "{}", "value": counts.get(minute, 0)}],
            }
            for minute in range(len(samples[-1].split()))
        ]
        tests.append({"interval": "1m", "input_series": series, "promql_expr_test": checks})
    (tmp_path / "cases.yaml").write_text(json.dumps({"tests": tests}))
    call("promtool", "test", "rules", tmp_path / "cases.yaml")


def test_every_alert_has_the_namespace_of_its_run(tmp_path):
    """Runs the alerts' unit tests again in a namespace, with the selector that the chart writes."""
    run = 'job="lockstep", namespace="team"'
    (tmp_path / "alerts.yaml").write_text(ALERTS.read_text().replace('job=~"lockstep.*"', run))
    # The cases are edited as text, since PyYAML would read a series such as 0x200 as a number.
    cases = [case for case in ALERT_CASES.read_text().split("\n\n") if "namespace" not in case]
    text = "\n\n".join(cases)
    for old, new in {
        "../../deploy/chart/files/": "",
        'job="lockstep"': run,
        "by (alertname)": "by (alertname, namespace)",
        "{alertname=": '{namespace="team", alertname=',
    }.items():
        assert old in text
        text = text.replace(old, new)
    (tmp_path / "cases.yaml").write_text(text)
    call("promtool", "test", "rules", tmp_path / "cases.yaml")


def test_each_alert_passes_its_unit_tests_and_has_a_runbook_entry():
    call("promtool", "test", "rules", ALERT_CASES)
    for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]:
        assert f'alertname="{rule["alert"]}"' in ALERT_CASES.read_text()
        assert f"\n## {rule['alert']}\n" in (TOP / "docs/runbook.md").read_text()
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{rule['alert'].lower()}"
