"""Finds what keeps a model, or a part of it, from being pruned."""

import warnings
from typing import Any

from morphtools.errors import amount
from morphtools.graph.flat import FlatGraph
from morphtools.inspection.problems import ERROR, WARNING, Problem, Report
from morphtools.options import Options
from morphtools.selection.allowed_widths import Widths
from morphtools.selection.analysis import by_weights
from morphtools.selection.target import Target
from morphtools.surgery import holds, obstacles

# By a part of the reason for a freeze, what to do about it, unless it ends by saying so.
_REMEDIES = {
    "on a path with no": 'Put one on that path too, or use score="group_lasso".',
    "model's input": "Put a layer between the input and the sum that ties them to it.",
    "cannot rebuild": "Write that layer with stock layers or keras.ops, or accept its width.",
    "normalizes across": "Use a batch norm there, or accept this width.",
}


def report(model: Any, graph: FlatGraph, score: str | None, cost: str, options: Options) -> Report:
    """Checks the model under one score and one cost."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # What is uncounted goes into the report.
        analysis = by_weights(holds.pinned(graph), score, cost, options=options, may_be_empty=True)
    coverage, problems = analysis.ranking.coverage, []
    if reason := obstacles.obstacle(model):
        remedy = "Use the structure file to build the narrower model yourself."
        problems.append(Problem(WARNING, "", reason, remedy))
    if not analysis.prunable:
        cause = analysis.why_nothing_is_prunable().partition("\n")[0]
        remedy = "Free the channels of some layer." if coverage.groups else ""
        cause = cause.removesuffix(f" {coverage.remedy}")
        problems.append(Problem(ERROR, "", cause, remedy or coverage.remedy))
    for layer in analysis.counted.uncounted:
        cause = "Its cost cannot be counted, so a budget does not cover it."
        problems.append(Problem(WARNING, layer, cause, "Give its loops and sizes fixed lengths."))
    for frozen in analysis.frozen:
        if "model's output" in frozen.reason:
            continue  # As it should be.
        reason, _, own = frozen.reason.partition(": ")
        remedy = next((text for part, text in _REMEDIES.items() if part in reason), "")
        remedy = f"{own[0].upper()}{own[1:]}." if own else remedy
        if "to score them by" in frozen.reason:
            remedy = coverage.remedy
        cause = f"Its channels are {reason}, with {frozen.cost_share:.1%} of the cost at stake."
        remedy = remedy or "Take that op off the channel axis, or accept this width."
        problems += [Problem(WARNING, layer, cause, remedy) for layer in frozen.layers]

    lowest = analysis.cost(Widths(analysis, Target(), ()).floors)
    note = (
        f"The lowest cost that can be reached is {amount(lowest)} {analysis.unit}, "
        f"{lowest / (analysis.full_cost or 1):.2%} of {amount(analysis.full_cost)}."
    )
    return Report(graph.name, "prunable", tuple(problems), lowest_cost=lowest, notes=(note,))
