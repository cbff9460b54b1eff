"""Writes the report of a run: one HTML page that loads nothing and runs nothing."""

import dataclasses
import importlib.resources

import jinja2
import numpy as np
from markupsafe import Markup

from morphtools._util import files, tables
from morphtools.errors import MorphtoolsError
from morphtools.report import charts
from morphtools.report.cpu_latency import Latency
from morphtools.report.result import Result, curve_table, remarks, summary_table

NAME = "report.html"
# In the history of a command, in place of "val_" for figures of the training data.
FITTED = "fitted_"

# In a history, but no measure of the model's quality.
_STEERING = ("cost", "strength", "penalty")


@dataclasses.dataclass(frozen=True)
class Course:
    """What a report shows besides a result.

    Attributes:
        costs: Steps, each with the cost from then on. Empty if nothing was trained.
        scores: What ranked each channel, and infinity for those that cannot be pruned.
        keep: The mask of channels that stayed.
    """

    model_name: str
    unit: str
    costs: charts.Points
    score_name: str
    scores: np.ndarray
    keep: np.ndarray
    latency: Latency


def is_report(path: files.Location) -> bool:
    """Returns whether a file is a page that `write` wrote."""
    return b": morphtools report</title>" in files.start_of(path)


def check_place(folder: str) -> None:
    """Raises if the page would replace a file that is no earlier report."""
    if files.exists(path := files.join(folder, NAME)) and not is_report(path):
        raise MorphtoolsError(
            f"{path} is no report of morphtools, and would be replaced. Move it, or choose "
            "another log_dir."
        )


def write(folder: str, result: Result, course: Course) -> None:
    """Writes the page into a folder."""
    summary = summary_table(result, course.unit)
    if course.latency.seconds:
        before, after = (1000 * each for each in course.latency.seconds)
        label = f"CPU latency, batch of {course.latency.batch_size} (ms)"
        summary.add_row(label, f"{before:.3g}", f"{after:.3g}", f"{after / before:.1%} left")
    is_ranked = np.isfinite(course.scores)
    spread = {
        "kept": course.scores[is_ranked & course.keep],
        "removed": course.scores[is_ranked & ~course.keep],
    }
    source = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    text = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        result=result,
        course=course,
        summary=Markup(tables.html(summary)),
        remarks=remarks(result),
        curve=Markup(tables.html(curve_table(result)) if result.curve else ""),
        figures=[
            _cost_chart(result, course) if course.costs else "",
            _curve_chart(result) if result.curve else "",
            *_metric_charts(result),
            charts.histogram("Channels by score", course.score_name, spread),
        ],
    )
    check_place(folder)
    files.write_text(files.join(folder, NAME), text)


def _cost_chart(result: Result, course: Course) -> Markup:
    scale = 100 / result.cost_before
    series = {"cost": [(step, scale * cost) for step, cost in course.costs]}
    if result.budget is not None:
        series["budget"] = [(step, scale * result.budget) for step in (0, course.costs[-1][0])]
    return charts.lines("Cost, in percent", "step", series, floor=0)


def _curve_chart(result: Result) -> Markup:
    points = [(100 * each.share, each.metrics[result.metric]) for each in result.curve]
    reported = {**result.fidelity, **result.metrics_after}
    chosen = 100 * result.cost_after / result.cost_before, reported[result.metric]
    return charts.lines(result.metric, "cost, in percent", {"tried": points, "chosen": [chosen]})


def _metric_charts(result: Result) -> list[Markup]:
    history, before = result.history, result.metrics_before
    evaluated = "validation" if result.evaluated_on == "validation" else "after each epoch"

    def by_epoch(name: str) -> list[tuple[float, float]]:
        return [(epoch, logs[name]) for epoch, logs in enumerate(history, 1) if name in logs]

    def chart(name: str) -> Markup:
        after = by_epoch(f"val_{name}") or by_epoch(f"{FITTED}{name}")
        series = {"training": by_epoch(name), evaluated: after}
        if name in before:
            series["given model"] = [(0, before[name]), (len(history), before[name])]
        return charts.lines(name, "epoch", series)

    keys = (key for logs in history for key in logs)
    names = dict.fromkeys(key.removeprefix("val_").removeprefix(FITTED) for key in keys)
    return [chart(name) for name in names if name not in _STEERING]
