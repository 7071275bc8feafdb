"""Prints the Grafana dashboard. `./dev dashboard` writes it to chart/files/dashboard.json."""

import itertools
import json
import re
from typing import NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models

SOURCE = models.DataSourceRef(type_val="prometheus", uid="${source}")
ENDINGS = 'lockstep_state{state=~"done|stopped|diverged"}'
WINDOW = "[$__rate_interval]"
NOT_EXTERNAL = " An external run does not measure this."
TIME_COLORS = {
    "training": "green",
    "redoing": "red",
    "waiting": "orange",
    "loading": "yellow",
    "saving": "blue",
    "paused": "gray",
}


class Mark(NamedTuple):
    """An annotation: a line across every graph, wherever the counter grows."""

    name: str
    counter: str
    label: str
    title: str
    color: str


MARKS = [
    Mark("Recoveries", "lockstep_recoveries_total", "cause", "Recovery: {{cause}}", "orange"),
    Mark("Suspicious steps", "lockstep_suspicious_steps_total", "job", "Spike", "yellow"),
    Mark("Diagnoses", "lockstep_diagnoses_total", "diagnosis", "Diagnosis: {{diagnosis}}", "red"),
    Mark("Rollbacks", "lockstep_rollbacks_total", "job", "Rollback", "purple"),
]


def of_the_run(expression: str) -> str:
    """Limits each metric to the chosen run."""
    return re.sub(r"\blockstep_\w+", r'\g<0>{job="$run"}', expression).replace("}{", ", ")


def new_events(counter: str, label: str) -> str:
    """The whole number by which a counter has grown since the graph's previous point.

    Prometheus's increase() extrapolates, and so gives fractions. The coordinator's counters come
    from its record, so the last sample before an outage is the one to compare with. A counter falls
    only when a new run takes the name of an old one, and then all of it is new.
    """

    def total(offset: str) -> str:
        live = f"max by ({label}) ({counter}{offset})"
        return f"({live} or max by ({label}) (last_over_time({counter}[1d]{offset})))"

    now, before = total(""), total(" offset $__interval")
    return f"({now} - {before} >= 0 or {now} < {before})"


def query(expression: str, legend: str, index: int = 0) -> prometheus.Dataquery:
    return (
        prometheus.Dataquery()
        .datasource(SOURCE)
        .expr(of_the_run(expression))
        .legend_format(legend)
        .ref_id(chr(ord("A") + index))
    )


def tile(title: str, expression: str, unit: str = "none", legend: str = "") -> stat.Panel:
    return (
        stat.Panel()
        .title(title)
        .datasource(SOURCE)
        .span(3)
        .height(4)
        .unit(unit)
        .no_value("unknown")
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .color_mode(kinds.BigValueColorMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .with_target(query(expression, legend).instant())
    )


def graph(
    title: str, description: str, series: dict[str, str], unit: str = "short"
) -> timeseries.Panel:
    panel = timeseries.Panel().title(title).description(description).datasource(SOURCE)
    for index, (legend, expression) in enumerate(series.items()):
        panel.with_target(query(expression, legend, index))
    return (
        panel.span(8)
        .height(8)
        .unit(unit)
        .legend(
            common.VizLegendOptions().show_legend(True).display_mode(kinds.LegendDisplayMode.LIST)
        )
        .tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI))
    )


def count_graph(title: str, description: str, series: dict[str, str]) -> timeseries.Panel:
    return (
        graph(title, description, series, "none")
        .draw_style(kinds.GraphDrawStyle.BARS)
        .stacking(common.StackingConfig().mode(kinds.StackingMode.NORMAL))
        .fill_opacity(100)
        .decimals(0)
        .min(0)
    )


def style(color: str, **custom: object) -> list[models.DynamicConfigValue]:
    settings = {"color": {"mode": "fixed", "fixedColor": color}} | {
        f"custom.{key}": value for key, value in custom.items()
    }
    return [models.DynamicConfigValue(key, value) for key, value in settings.items()]


def log_axis(base: int) -> common.ScaleDistributionConfig:
    return common.ScaleDistributionConfig().type(kinds.ScaleDistribution.LOG).log(base)


def tiles() -> list[stat.Panel]:
    training = 'last_over_time(lockstep_time_seconds_total{use="training"}[$__range])'
    all_uses = "last_over_time(lockstep_time_seconds_total[$__range])"
    return [
        tile(
            "State",
            f"lockstep_state == 1 or last_over_time({ENDINGS}[$__range]) == 1",
            legend="{{state}}",
        )
        .text_mode(kinds.BigValueTextMode.NAME)
        .no_value("no coordinator"),
        tile(
            "Since the last applied step",
            "time() - (last_over_time(lockstep_applied_timestamp_seconds[$__range]) > 0)",
            "s",
        ),
        tile("Step", "last_over_time(lockstep_step[$__range])"),
        tile(
            "Progress",
            "last_over_time(lockstep_step[$__range])"
            " / (last_over_time(lockstep_final_step[$__range]) > 0)",
            "percentunit",
        ).description("Of the job's steps, which an external run need not give."),
        tile(
            "Time spent training", f"sum({training}) / sum({all_uses})", "percentunit"
        ).description("The share of the whole run's time that went to new steps."),
        tile("Replicas", "last_over_time(lockstep_data_parallel[$__range])").description(
            "In an external run each rank counts as one, however the program splits its model."
        ),
        # An external run's coordinator stays after its ranks have finished, and misses none.
        tile(
            "Workers missing",
            "clamp_min(lockstep_workers_needed - lockstep_workers_connected, 0)"
            f" * on () group_left () (1 - max({ENDINGS}))",
        ).description("From the job's full size. A run that has shrunk trains on without them."),
        tile(
            "Since the last checkpoint",
            "time() - (last_over_time(lockstep_checkpoint_timestamp_seconds[$__range]) > 0)",
            "s",
        ).description("The coordinator does not know of an external run's checkpoints."),
    ]


def scaler_graphs() -> list[timeseries.Panel]:
    skips = new_events("lockstep_steps_skipped_total", "reason")
    # The guard's skips leave the scaler alone, so the scale's graph does not mark them.
    scaler_skips = new_events('lockstep_steps_skipped_total{reason!="spike"}', "reason")
    origins = new_events("lockstep_nonfinite_origin_total", "rank")
    return [
        graph(
            "Loss scale",
            "A healthy fp16 scale is a saw: it doubles, overflows once, and halves.",
            {
                "scale": "lockstep_loss_scale",
                "skip": f"lockstep_loss_scale and on () sum({scaler_skips}) > 0",
            },
            "none",
        )
        .scale_distribution(log_axis(2))
        .line_interpolation(kinds.LineInterpolation.STEP_AFTER)
        .override_by_name("skip", style("red", drawStyle="points", pointSize=7)),
        count_graph("Skips by reason", "Each skipped step is in one bar.", {"{{reason}}": skips}),
        count_graph(
            "Overflow origin by rank",
            "The ten ranks that first saw a bad value most often. One alone suggests its device.",
            {"rank {{rank}}": f"topk(10, {origins})"},
        ),
    ]


def training_graphs() -> list[timeseries.Panel]:
    return [
        graph(
            "Gradient norm",
            "The coordinator keeps the maximum, since scrapes miss most steps.",
            {
                "norm": "lockstep_grad_norm",
                "maximum": f"max_over_time(lockstep_grad_norm_max{WINDOW})",
                "clipped above": "lockstep_clip_norm > 0",
            },
        )
        .scale_distribution(log_axis(10))
        .override_by_name(
            "clipped above", style("red", lineStyle={"fill": "dash", "dash": [8, 8]})
        ),
        graph(
            "Loss",
            "The last finite one.",
            {"training": "lockstep_loss != 0", "validation": "lockstep_validation_loss >= 0"},
        ),
        graph(
            "Learning rate", "Of the last applied step.", {"rate": "lockstep_learning_rate"}, "sci"
        ),
    ]


def guard_panels() -> list[stat.Panel | timeseries.Panel]:
    def total(counter: str) -> str:
        return f"max by (diagnosis) (last_over_time({counter}[$__range]))"

    totals = (
        tile("The guard", total("lockstep_suspicious_steps_total"), legend="suspicious steps")
        .with_target(query(total("lockstep_diagnoses_total"), "{{diagnosis}}", 1).instant())
        .with_target(query(total("lockstep_rollbacks_total"), "rollbacks", 2).instant())
        .description("Suspicious steps, their diagnoses and rollbacks, over the whole run.")
        .text_mode(kinds.BigValueTextMode.VALUE_AND_NAME)
        .orientation(kinds.VizOrientation.HORIZONTAL)
    )
    panels: list[stat.Panel | timeseries.Panel] = [
        totals,
        graph(
            "Update norm",
            "How far the last update moved the weights. It can rise before the loss does."
            + NOT_EXTERNAL,
            {"norm": "lockstep_update_norm"},
        ).scale_distribution(log_axis(10)),
        graph(
            "Gradient underflow",
            "The share of activation gradients that were zero or subnormal at the last probe."
            " Masked tokens count too." + NOT_EXTERNAL,
            {"zero or subnormal": "lockstep_gradient_underflow_ratio"},
            "percentunit",
        ).min(0),
        graph(
            "Overflow headroom",
            "How often the loss scale could double before the last probe's largest gradient"
            " overflows. It is about 100 or more outside fp16." + NOT_EXTERNAL,
            {"bits": "lockstep_overflow_headroom_bits"},
            "none",
        ),
    ]
    return [panel.span(6).height(8) for panel in panels]


def speed_graphs() -> list[timeseries.Panel]:
    decisions = f"sum by (le) (rate(lockstep_decision_seconds_bucket{WINDOW}))"
    return [
        graph(
            "Tokens a second",
            "Steps that are redone in catch-up do not count."
            " An external run has this only if its program reports its tokens.",
            {"tokens/s": f"rate(lockstep_tokens_total{WINDOW}) and lockstep_tokens_total > 0"},
        ),
        graph(
            "Each rank's own compute time",
            "Forward and backward, for the 16 slowest ranks.",
            {
                "rank {{rank}}": "topk(16, lockstep_rank_compute_seconds > 0)",
                "median": "quantile(0.5, lockstep_rank_compute_seconds > 0)",
            },
            "s",
        ),
        graph(
            "Decision latency",
            "From a step's last vote to its decision being durable and sent.",
            {f"p{p}": f"histogram_quantile({p / 100}, {decisions})" for p in (50, 99)},
            "s",
        ),
    ]


def fault_graphs() -> list[timeseries.Panel]:
    time_spent = (
        graph(
            "Where the time went",
            "Each use's share of the window before each point.",
            {"{{use}}": f"rate(lockstep_time_seconds_total{WINDOW})"},
            "percentunit",
        )
        .stacking(common.StackingConfig().mode(kinds.StackingMode.NORMAL))
        .fill_opacity(70)
        .line_width(0)
        .min(0)
        .span(16)
    )
    for use, color in TIME_COLORS.items():
        time_spent.override_by_name(use, style(color))
    return [
        time_spent,
        graph(
            "Replicas and workers",
            "With parallel.min_data, a run shrinks while workers are missing, and then grows back.",
            {
                "replicas": "lockstep_data_parallel",
                "workers connected": "lockstep_workers_connected",
                "workers at full size": "lockstep_workers_needed",
            },
            "none",
        )
        .line_interpolation(kinds.LineInterpolation.STEP_AFTER)
        .decimals(0)
        .min(0),
    ]


def build() -> dashboard.Dashboard:
    board = (
        dashboard.Dashboard("Lockstep")
        .uid("lockstep")
        .tags(["lockstep"])
        .refresh("10s")
        .time("now-1h", "now")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("source").label("Source").type("prometheus"))
        .with_variable(
            dashboard.QueryVariable("run")
            .label("Run")
            .datasource(SOURCE)
            .query("label_values(lockstep_step, job)")
            .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        )
    )
    for mark in MARKS:
        board.annotation(
            dashboard.AnnotationQuery()
            .name(mark.name)
            .datasource(SOURCE)
            .icon_color(mark.color)
            .expr(of_the_run(new_events(mark.counter, mark.label) + " > 0"))
        )
    # Links name a panel by its number, so new panels go last.
    rows = [tiles(), scaler_graphs(), training_graphs(), speed_graphs(), fault_graphs()]
    for number, panel in enumerate(itertools.chain(*rows, guard_panels()), 1):
        board.with_panel(panel.id(number))
    return board


if __name__ == "__main__":
    document = json.loads(JSONEncoder().encode(build().build()))
    # The Prometheus source's own key, which the SDK's annotation lacks.
    for annotation, mark in zip(document["annotations"]["list"], MARKS, strict=True):
        annotation["titleFormat"] = mark.title
    print(json.dumps(document, sort_keys=True, indent=1))
