"""Starts a run with the cut: ranks the channels on examples, and refits what is left."""

import contextlib
import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

from morphtools._util.progress_bar import ProgressBar
from morphtools.calibration.calibration import Calibration
from morphtools.calibration.data_ranking import DataRanking
from morphtools.calibration.examples import Examples
from morphtools.keras_compat import libraries
from morphtools.pruning import timed
from morphtools.selection.analysis import Analysis
from morphtools.selection.selector import Selector
from morphtools.selection.target import Target
from morphtools.surgery.surgery import Surgery
from morphtools.training import step_hooks
from morphtools.training.workers import Workers


class FirstCut:
    """Measures a model on `batches` of what it is called with.

    Args:
        by_data: Whether they rank the channels too, in place of the analysis's own ranking.

    Attributes:
        scores: What ranked the channels.
        keep: The mask of the channels that stay.
    """

    def __init__(
        self,
        analysis: Analysis,
        target: Target,
        batches: Iterable[Any],
        by_data: bool,
        verbose: bool,
    ) -> None:
        model = analysis.graph.model
        self._workers = Workers(model.distribute_strategy)
        with contextlib.ExitStack() as stack:
            if hasattr(model, "preprocess_samples"):
                # The batches have been through it.
                stack.enter_context(step_hooks.replaced(model, "preprocess_samples", _unchanged))
            examples = Examples(model, ((x,) for x in batches))
        if by_data:
            # It shares the costs, which may have been measured.
            analysis = copy.copy(analysis)
            analysis.ranking = DataRanking(analysis.network)
        self._calibration = Calibration(analysis, examples, ProgressBar(verbose))
        self.scores = scores = analysis.scores()
        selector = Selector(analysis, target)
        every = np.ones(len(scores), bool)
        self.keep, _ = timed.settle(analysis, selector, lambda at: selector.fit(scores, every, at))

    def refit(self, surgery: Surgery) -> float:
        """Refits the cut model, and returns how far its outputs then are from the given model's."""
        shift = self._calibration.refit(surgery)
        self._workers.share(libraries.weights_of(surgery.model))
        return shift


def _unchanged(method: Any, x: Any) -> Any:
    return (x,)
