"""Builds the model in which some layers are factored, and gives it its weights."""

from collections.abc import Mapping

import numpy as np

from morphtools.calibration.data_ranking import MOST_INPUTS
from morphtools.factoring.candidates import Candidate, Splits
from morphtools.factoring.factors import Thinning
from morphtools.factoring.statistics import Part, Statistics
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.surgery import pairs, planning, surgery
from morphtools.surgery.plan import Edit
from morphtools.surgery.planning import Shapes
from morphtools.surgery.surgery import Surgery


def build(graph: KerasGraph, shapes: Shapes, splits: Splits) -> Surgery:
    """Cuts a model that has no gates, in one plan. The pairs' kernels are left to be filled."""
    edits = {
        id(each.layer): Edit(
            rank=rank,
            form=form,
            is_stock=each.is_stock,
            inputs=tuple(shapes.changes(each.calls[0].inputs)),
        )
        for each, (form, rank) in splits.items()
    }
    return surgery.apply(planning.plan(graph, shapes, edits), graph.model)


def thinnings(
    narrow: Surgery, splits: Splits, statistics: Mapping[Candidate, Statistics]
) -> dict[int, Thinning]:
    """Prepares the refit of a model that has only lost channels, in which kernels lose their rank.

    Those that no regression reaches lose it at once, so that the others make up for them.
    """
    found = {}
    for each, split in splits.items():
        own = statistics.get(each) or Statistics(each)
        thinning = found[each.key] = Thinning(own, split, part := _part(each, narrow))
        if each.is_table or len(part[0]) > MOST_INPUTS:
            twin = narrow.copy_of(each.layer)
            pairs.assign(twin, thinning.alone(each.matrix(twin)))
    return found


def fill(done: Surgery, narrow: Surgery, splits: Splits, thinned: Mapping[int, Thinning]) -> None:
    """Gives the factored model the weights of the one that has only lost channels."""
    for old, new in done.twins:
        new.assign(narrow.copy_of(old).numpy())
    for each in splits:
        made = thinned[each.key].factors(each.matrix(narrow.copy_of(each.layer)))
        for part, values in zip(done.editor.pairs[id(each.layer)][1:], made, strict=True):
            if part is not None and values is not None:
                pairs.assign(part, values)


def _part(candidate: Candidate, narrow: Surgery) -> Part:
    kept, shape = narrow.kept(candidate.weight.variable), candidate.weight.shape

    def side(axes: list[int]) -> np.ndarray:
        places = np.ix_(*(kept.get(axis, np.arange(shape[axis])) for axis in axes))
        return np.ravel_multi_index(places, [shape[axis] for axis in axes]).ravel()

    inputs, outputs = map(side, candidate.axes)
    return inputs, outputs
