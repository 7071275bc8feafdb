"""The metrics, the dashboard and the alerts, against a real Prometheus."""

import json
import math
import os
import re
import shutil
import signal
import sys
import time
from urllib.parse import urlencode

import yaml

from tests.deploy.cluster import CHART, TOP, call
from tests.harness import children_of, free_address, http_get, wait_until

DASHBOARD = CHART / "files/dashboard.json"
ALERTS = CHART / "files/alerts.yaml"


def test_the_dashboard_is_what_the_sdk_writes():
    assert call(sys.executable, TOP / "deploy/dashboard.py").stdout == DASHBOARD.read_text(), (
        "run ./dev dashboard"
    )


def test_every_dashboard_query_has_data_from_a_live_run(run, spawn, tmp_path):
    metrics, address = free_address(), free_address()
    config = yaml.safe_load((TOP / "deploy/compose/prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [metrics]
    (tmp_path / "prometheus.yaml").write_text(json.dumps(config))
    shutil.copy(ALERTS, tmp_path)
    spawn(
        shutil.which("prometheus"),
        f"--config.file={tmp_path}/prometheus.yaml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    )
    job = [
        "steps=1000000",
        "parallel.data=2",
        "precision=fp16",
        "loss_scale.growth_interval=10",
        "checkpoint.every_steps=50",
    ]
    job += ["data.validation=../words.txt", "validation={every_steps: 40, batches: 1}"]
    train = spawn("lockstep", *run.arguments(*job), "--metrics-listen", metrics)

    def ask(path, **parameters):
        return json.loads(http_get(f"http://{address}/api/v1/{path}?{urlencode(parameters)}"))[
            "data"
        ]

    def values(expression):
        for variable, value in {
            "$run": "lockstep",
            "$__rate_interval": "5s",
            "$__range": "1h",
        }.items():
            expression = expression.replace(variable, value)
        try:
            series = ask("query", query=expression, time=time.time())["result"]
        except OSError:
            return []
        return [value for one in series if math.isfinite(value := float(one["value"][1]))]

    def wait_for_data(expression):
        print(expression)
        enough = len if "clamp_min" in expression else any  # No worker is missing.
        wait_until(lambda: enough(values(expression)), 20)

    wait_until(lambda: values("lockstep_checkpoint_step > 0"))
    os.kill(list(children_of(train))[1], signal.SIGKILL)
    wait_until(lambda: run.events("recovery"))

    board = json.loads(DASHBOARD.read_text())
    queries = [target["expr"] for panel in board["panels"] for target in panel["targets"]]
    for expression in [*queries, *(one["expr"] for one in board["annotations"]["list"])]:
        wait_for_data(expression)
    assert ask("label/job/values", **{"match[]": "lockstep_step"}) == ["lockstep"]
    assert min(values("lockstep_grad_norm_max - lockstep_grad_norm")) > 0

    (group,) = ask("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    assert not values('ALERTS{alertstate="firing"}')
    page = http_get(f"http://{metrics}/metrics")
    call("promtool", "check", "metrics", input=page)
    used = {word for rule in group["rules"] for word in re.findall(r"lockstep_\w+", rule["query"])}
    assert used <= set(re.findall(r"(?m)^lockstep_\w+", page))


def test_each_alert_passes_its_unit_tests_and_has_a_runbook_entry():
    cases = TOP / "tests/deploy/alerts_test.yaml"
    call("promtool", "test", "rules", cases)
    for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]:
        assert f'alertname="{rule["alert"]}"' in cases.read_text()
        assert f"\n## {rule['alert']}\n" in (TOP / "docs/runbook.md").read_text()
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{rule['alert'].lower()}"
