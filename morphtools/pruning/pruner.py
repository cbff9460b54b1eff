"""Analyses and measures a model once, and cuts it to any number of targets."""

import dataclasses
import functools
from typing import Any

import numpy as np

from morphtools._util.progress_bar import ProgressBar
from morphtools.calibration.calibration import Calibration
from morphtools.calibration.data_ranking import DataRanking
from morphtools.calibration.examples import Examples
from morphtools.channels.structure import Structure
from morphtools.costs.network import Network
from morphtools.errors import MorphtoolsError, RebuildError
from morphtools.options import Options
from morphtools.pruning import timed
from morphtools.pruning.cut import cut
from morphtools.pruning.result import Result
from morphtools.selection.analysis import Analysis, by_weights
from morphtools.selection.budgets import Limit
from morphtools.selection.selector import Selector
from morphtools.selection.target import Target
from morphtools.surgery import holds, obstacles
from morphtools.surgery.surgery import Surgery

BY_DATA = DataRanking.name
_ATTEMPTS = 4


@dataclasses.dataclass(frozen=True)
class Method:
    """How channels are chosen.

    Attributes:
        score: The name of a score of the weights, None to choose one, or `BY_DATA`.
        structure: The channels to keep, in place of any ranking.
        examples: What to refit on.
    """

    cost: str
    options: Options
    score: str | None = None
    threshold: float | None = None
    structure: Structure | None = None
    examples: Examples | None = None

    @property
    def ranks_by_data(self) -> bool:
        """Without examples, a score of that name can only be the user's own."""
        return self.score == BY_DATA and self.examples is not None


class Pruner:
    """Cuts one model, given its graph with the pins of `holds.pinned`.

    Attributes:
        keep: The mask of the last cut.
    """

    def __init__(self, model: Any, graph: Any, method: Method, bar: ProgressBar) -> None:
        self._model, self._method, self._bar = model, method, bar
        self._analyse(graph)
        self.keep = np.ones(self.analysis.channels.count, bool)

    def cut(self, target: Target) -> tuple[Result, Surgery]:
        """Returns the model at a target, refitted if there are examples."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            self.keep, limits = self._select(target)
            obstacles.check(self._model, self.analysis.structure(self.keep))
            try:
                return self._cut(limits)
            except RebuildError:
                if not attempts_left:
                    raise
                # Some code takes a small cut, and not this one.
                self._analyse(holds.pinned(self.analysis.graph, self.keep, strict=True))
        raise AssertionError

    def _analyse(self, graph: Any) -> None:
        method = self._method
        vars(self).pop("_calibration", None)
        self.analysis: Analysis
        if method.ranks_by_data:
            network = Network.of(graph, method.options)
            self.analysis = Analysis(network, DataRanking(network), method.cost, method.options)
        else:
            may_be_empty = method.structure is not None
            self.analysis = by_weights(
                graph, method.score, method.cost, method.threshold, method.options, may_be_empty
            )

    @functools.cached_property
    def _calibration(self) -> Calibration:
        assert self._method.examples is not None
        return Calibration(self.analysis, self._method.examples, self._bar)

    def _select(self, target: Target) -> tuple[np.ndarray, list[Limit]]:
        analysis = self.analysis
        if self._method.structure is not None:
            return _mask_of(self._method.structure, analysis), []
        selector = Selector(analysis, target)
        if target.budget is None:
            return selector.alive(analysis.scores()), []
        everything = np.ones(analysis.channels.count, bool)

        def choose(limits: Any) -> np.ndarray:
            # Only now, when the budget is known to be within reach, is the data worth running.
            if self._method.ranks_by_data:
                self._calibration  # noqa: B018
            return selector.fit(analysis.scores(), everything, limits)

        return timed.settle(analysis, selector, choose)

    def _cut(self, limits: list[Limit]) -> tuple[Result, Surgery]:
        analysis = self.analysis
        if self._method.examples is None:
            dead = analysis.scores() <= analysis.ranking.threshold
            return cut(analysis, self.keep, limits, dead)
        result, surgery = cut(analysis, self.keep, limits, compares=False)
        shift = self._calibration.refit(surgery)
        held_out = self._method.examples.held_out
        return dataclasses.replace(result, output_shift=shift, held_out=held_out), surgery


def _mask_of(structure: Structure, analysis: Analysis) -> np.ndarray:
    if not isinstance(structure, Structure):
        raise MorphtoolsError(
            "structure must say which channels stay: pass a morphtools.Structure, or the path of "
            f"one that was saved. Found {type(structure).__name__}."
        )
    keep = structure.to_mask(analysis.network.nameable, analysis.channels)
    for value, axes in analysis.channels.values.items():
        if not all(keep[axis.ids].any() for axis in axes.values()):
            raise MorphtoolsError(
                f"The structure leaves {value.node.layer!r} with no channel, which would cut the "
                "model in two. Prune without it: every layer then keeps min_width channels."
            )
    return keep
