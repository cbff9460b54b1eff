"""The view of an analysis op by op, as MorphNet's tools expect it."""

import contextlib
import functools
from collections.abc import Iterator

import tensorflow as tf

from morphtools import tpu_util
from morphtools._util import tf_internals, variable_handles
from morphtools.channels.channel_map import Axis
from morphtools.frontend.tensor_adapter import TensorGraph
from morphtools.graph.flat import Value, weight_behind
from morphtools.graph.open_sizes import OpenSizes
from morphtools.regularizer.dense_scores import ScorePlan, Snapshot
from morphtools.selection.analysis import Analysis
from morphtools.selection.weight_ranking import WeightRanking
from morphtools.v1.framework.generic_regularizers import OpRegularizer


class Vectors(OpRegularizer):
    """An `OpRegularizer` that holds two tensors."""

    def __init__(self, scores: tf.Tensor, alive: tf.Tensor) -> None:
        self._scores, self._alive = scores, alive

    @property
    def regularization_vector(self) -> tf.Tensor:
        return self._scores

    @property
    def alive_vector(self) -> tf.Tensor:
        return self._alive


class OpRegularizerManager:
    """Gives the scores of any op. Get one from a regularizer's `op_regularizer_manager`.

    Attributes:
        open_sizes: Those that the analysis took at a stand-in, if the cost depends on any.
    """

    def __init__(
        self, analysis: Analysis[TensorGraph, WeightRanking], open_sizes: OpenSizes | None = None
    ) -> None:
        self.analysis, self.open_sizes = analysis, open_sizes
        self.plan = ScorePlan(analysis)
        self._snapshots: dict[tuple[object, ...], Snapshot] = {}
        self._vectors: dict[tuple[Snapshot, Axis], Vectors] = {}

    @functools.cached_property
    def ops(self) -> set[tf.Operation]:
        """The ops between the boundaries."""
        return set(self.analysis.graph.ops)

    def get_regularizer(self, op: tf.Operation) -> OpRegularizer | None:
        """Returns the scores of an op's output channels, or None if none of them can be pruned."""
        value = self.analysis.graph.ops.get(op)
        if value is None or not value.node.is_activation:
            return None
        return self.vectors_of(value)

    def vectors_of(self, value: Value, along: int | None = None) -> OpRegularizer | None:
        """Returns the scores along one axis of a value, or along the first that can be pruned."""
        axes, rank = self.analysis.channels.values.get(value, {}), len(value.shape or ())
        wanted = [axis for index, axis in axes.items() if along in (None, index, index - rank)]
        axis = next((each for each in wanted if each.groups & self._prunable), None)
        if axis is None:
            return None
        with self.building("morphtools_vectors"):
            key = self.snapshot(), axis
            if key not in self._vectors:
                self._vectors[key] = self._lay_out(*key)
        return self._vectors[key]

    def is_source_op(self, op: tf.Operation) -> bool:
        """Returns whether an op's own weight gives its channels their scores."""
        value = self.analysis.graph.ops.get(op)
        if value is None or value.node.op is not op:
            return False
        is_user = value.node.is_activation or value.node.type in ("Gate", "Mul")
        return is_user and any(weight_behind(each) in self._sources for each in value.node.inputs)

    @contextlib.contextmanager
    def building(self, name: str) -> Iterator[None]:
        """Enters the model's graph, unless it or a loop in it is being built, and a name scope."""
        with variable_handles.entered(self.analysis.ranking.v1_graph), tf.name_scope(name):
            yield

    def snapshot(self) -> Snapshot:
        """Returns the scores for the place being built: a tensor in a loop is of no use outside."""
        graph = tf.compat.v1.get_default_graph()
        if tf.compat.v1.executing_eagerly_outside_functions():
            return Snapshot(self.plan)
        key = graph, tf_internals.control_flow_context(graph), tpu_util.is_on_cpu()
        if key not in self._snapshots:
            self._snapshots[key] = Snapshot(self.plan)
        return self._snapshots[key]

    @functools.cached_property
    def _prunable(self) -> frozenset[int]:
        return frozenset(self.analysis.prunable)

    @functools.cached_property
    def _sources(self) -> frozenset[object]:
        return frozenset(source.weight for source in self.analysis.ranking.scoring.sources)

    def _lay_out(self, snapshot: Snapshot, axis: Axis) -> Vectors:
        scores: list[tf.Tensor] = []
        flags: list[tf.Tensor] = []
        for group, repeat in axis.runs:
            size = self.plan.sizes[group]
            pair = snapshot.by_group.get(group) or (tf.zeros([size]), tf.ones([size]))
            for vectors, vector in zip((scores, flags), pair, strict=True):
                vectors.append(tf.repeat(vector, repeat) if repeat > 1 else vector)
        return Vectors(tf.concat(scores, 0), tf.concat(flags, 0) > 0)
