"""A release's chart values are still accepted, and each still has an effect."""

import re

from tests.deploy.cluster import example_files, helm_template, render
from tests.released.release import read_yaml

# The chart makes no random keys for an existing Secret, so equal values render equal text. The
# device suits workers with and without GPUs, and the dashboard gives `monitoring.labels` a use.
STARTING_POINT = {
    "security": {"existingSecret": "mine"},
    "job": {"device": "cpu"},
    "monitoring": {"dashboard": True},
}


def with_value(values, path, value):
    key, *rest = path
    return values | {key: with_value(values.get(key, {}), rest, value) if rest else value}


def test_every_value_changes_what_the_chart_renders(release):
    before = helm_template(STARTING_POINT).stdout
    assert helm_template(STARTING_POINT).stdout == before
    for key, value in read_yaml(release / "chart/changes.yaml").items():
        assert helm_template(with_value(STARTING_POINT, key.split("."), value)).stdout != before, (
            key
        )


def test_the_values_files_render_and_the_images_hold_the_files_that_they_name(release):
    """`helm upgrade --reuse-values` gives today's chart an earlier release's defaults."""
    defaults, cpu = (f"--values={release}/chart/{name}.yaml" for name in ("values", "values-cpu"))
    for flags in ([defaults], [defaults, cpu]):
        job = render({}, *flags)["ConfigMap", "trial-job"]["data"]["job.json"]
        named = set(re.findall(r"/opt/lockstep/example/[^/\"]+", job))
        assert named
        assert named <= set(example_files())
