"""Ranks channels by the model's weights: its gammas, kernels or gates."""

import functools

import numpy as np
import tensorflow as tf

from morphtools._util import variable_handles
from morphtools.costs.network import Network
from morphtools.errors import MorphtoolsError, check_amount, look_up
from morphtools.options import Options
from morphtools.selection.ranking import Coverage
from morphtools.selection.scores import SCORES, ScoreKind

_REFIT = "prune can cut them and refit, if it is given data= and no score"


class WeightRanking:
    """A `Ranking` in which a channel scores the largest magnitude among its sources."""

    compares_across_layers = needs_data = False

    def __init__(
        self, network: Network, score: str | ScoreKind, threshold: float | None, options: Options
    ) -> None:
        kind = score if isinstance(score, ScoreKind) else look_up("score", score, SCORES)
        if threshold is not None:
            check_amount("threshold", threshold)
        self.name = score if isinstance(score, str) else ""
        self.threshold = kind.threshold if threshold is None else float(threshold)
        self.scoring = scoring = kind.find(network, options)
        groups = {group for source in scoring.sources for group in source.axis.groups}
        inexact = {g: f"{reason}: {_REFIT}" for g, reason in network.channels.inexact.items()}
        self.coverage = Coverage(
            groups, scoring.needs, scoring.remedy, scoring.unreliable | inexact
        )
        self._network = network
        self._readings: list[tf.Tensor] = []

    @functools.cached_property
    def v1_graph(self) -> tf.Graph | None:
        """The graph whose sessions hold the weights, or None if they are eager."""
        weights = self._network.graph.weights
        return variable_handles.v1_graph_of(weights[0].variable) if weights else None

    def scores(self, session: tf.compat.v1.Session | None = None) -> np.ndarray:
        """Reads the weights. Those of a v1 graph need a session, or a default one."""
        measured = np.zeros(self._network.channels.count, np.float32)
        for source, values in zip(self.scoring.sources, self._read_sources(session), strict=True):
            if not np.isfinite(values).all():
                raise MorphtoolsError(
                    f"The weight {source.weight.variable.name} holds NaN or infinity, so its "
                    "channels cannot be ranked. Go back to weights from before training diverged."
                )
            np.maximum.at(measured, source.axis.ids, np.abs(values))
        return measured

    def _read_sources(self, session: tf.compat.v1.Session | None) -> list[np.ndarray]:
        sources, graph = self.scoring.sources, self.v1_graph
        if graph is None:
            with tf.init_scope():
                return [source.read()[0].numpy() for source in sources]
        session = session or tf.compat.v1.get_default_session()
        if session is None:
            raise MorphtoolsError("The weights of a v1 graph live in a session. Pass session=.")
        if not self._readings:  # Once, so that the graph does not grow with each look.
            with graph.as_default(), tf.init_scope():
                self._readings = [source.read()[0] for source in sources]
        return session.run(self._readings)
