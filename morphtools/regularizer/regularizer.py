"""The public regularizer."""

import numbers
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools._util.json_state import JsonState
from morphtools.channels.structure import Structure
from morphtools.errors import MorphtoolsError, check_amount
from morphtools.frontend import dispatch
from morphtools.keras_compat import libraries
from morphtools.options import parse_options
from morphtools.regularizer.dense_term import DenseTerm
from morphtools.regularizer.watchdog import Watchdog
from morphtools.selection import budgets, masks
from morphtools.selection.analysis import Frozen, WeightAnalysis, by_weights, keys_at_worst
from morphtools.surgery import holds


class Regularizer(JsonState):
    """Pushes the channels of a model toward zero, each as hard as it is costly.

    The term is the sum over channels of their score times the cost of one more such channel at the
    current alive widths (Gordon et al., MorphNet, arXiv 1711.06798). Channels that must go
    together, such as those of a residual sum, share one score.

    In a `tf.train.Checkpoint` it saves its strength, and refuses to be restored for another model.

    Args:
        model: A Keras 3 or tf_keras model of any kind, a `tf.function`, a callable `tf.Module`,
            or the output tensors of a graph. Its weights are read, never written.
        score: What measures a channel's use: "gamma", "group_lasso" or "gate". By default the
            first of gamma, gate and group_lasso by which any channel can be pruned.
        cost: What to save: "flops", "params", "activations", "bit_ops", "latency" or
            "tpu_cycles".
        threshold: A channel is alive while its score is above this. By default 0.01 for "gamma",
            0.001 for "group_lasso" and 0.5 for "gate".
        input_shape: The shape of one example, where the model does not settle it. For several
            inputs, a list or dict of shapes.
        **options: `l1_fraction`, `hardware`, `inference_batch`, `keep`, `tie`, `input_boundary`
            and `output_boundary`, as in `morphtools.options.Options`.

    Raises:
        MorphtoolsError: The model has no channel that could be pruned. The message says why.
    """

    def __init__(
        self,
        model: Any,
        score: str | None = None,
        cost: str = "flops",
        threshold: float | None = None,
        *,
        input_shape: Any = None,
        **options: Any,
    ) -> None:
        parsed = parse_options(options, score, cost)
        self._model = model
        graph = dispatch.flatten(model, input_shape)
        # The widths of a subclassed model can also be used to build it anew, whatever it holds.
        graph = holds.pinned(graph) if libraries.is_layer_graph(model) else graph
        self._analysis = by_weights(graph, score, cost, threshold, parsed, mixes=False)
        self._dense = DenseTerm(self._analysis)
        self._collected: tf.Tensor | None = None
        self._strength: Any = None
        self._is_attached = False
        weights = [source.weight.variable for source in self._analysis.ranking.scoring.sources]
        self._watchdog = Watchdog(model if libraries.is_layer(model) else None, weights)

    @tf.autograph.experimental.do_not_convert
    def term(self) -> tf.Tensor:
        """Returns the float32 scalar to add to a loss, times a strength, in the cost's unit."""
        return self._watchdog.marked(self._dense.term())

    @tf.autograph.experimental.do_not_convert
    def cost(self) -> tf.Tensor:
        """Returns the cost of the alive channels, as a float32 scalar."""
        return self._dense.cost()

    def structure(self, session: Any = None) -> Structure:
        """Returns the alive output channels by layer. A v1 graph needs a session, or a default."""
        analysis = self._analysis
        if analysis.ranking.v1_graph is not None:
            self._watchdog.check_graph(analysis.ranking.v1_graph)
        scores = analysis.scores(analysis.ranking.scores(session))
        everything = np.ones(len(scores), bool)
        alive = masks.alive_counts(analysis, scores)
        return analysis.structure(masks.best(analysis, scores, everything, alive))

    def expand(self, structure: Structure, budget: float) -> dict[str, int]:
        """Returns the widths of a structure, all scaled up by the largest factor within a budget.

        The widths are for building a new model, and may pass the original ones.
        """
        analysis = self._analysis
        keep = structure.to_mask(analysis.network.nameable, analysis.channels)
        return budgets.expand(analysis, analysis.layers, keep, budget)

    @property
    def frozen(self) -> tuple[Frozen, ...]:
        """The channels that are never penalized: their `layers`, `reason` and `cost_share`."""
        return self._analysis.frozen

    @property
    def score(self) -> str:
        """The name of the score."""
        return self._analysis.ranking.name

    @property
    def strength(self) -> Any:
        """What `attach` was last given, or what a checkpoint restored. None before either."""
        return self._strength

    def attach(self, strength: float | tf.Variable | None = None) -> None:
        """Adds `strength * term()` to a Keras model's losses, so that `model.fit` minimizes it.

        In a v1 graph it goes into the collection of regularization losses. A second call replaces
        the strength. A variable can be changed during training. None stands for the strength
        that the regularizer already has, as after a restore.
        """
        strength = self._strength if strength is None else strength
        if not isinstance(strength, tf.Variable | keras.Variable | tf.Tensor):
            check_amount("strength", strength)
        if hasattr(self._model, "trainable_weights"):
            self._check_trainable()
        self._set_loss(lambda: self.term() * _as_float32(strength))
        self._strength, self._is_attached = strength, True
        self._watchdog.start()

    def detach(self) -> None:
        """Takes the term out of the model's losses, if it is there."""
        self._set_loss(None)
        self._is_attached = False
        self._watchdog.stop()

    def identity(self) -> dict[str, Any]:
        return self._analysis.identity()

    def optional_keys(self) -> list[str]:
        return keys_at_worst(self.identity())

    def state(self) -> dict[str, Any]:
        is_number = isinstance(self._strength, numbers.Real)
        return {"strength": float(self._strength) if is_number else None}

    def set_state(self, state: dict[str, Any]) -> None:
        if state["strength"] is None:
            return
        if isinstance(self._strength, tf.Variable | keras.Variable):
            self._strength.assign(state["strength"])
        elif self._is_attached:
            self.attach(state["strength"])
        else:
            self._strength = state["strength"]

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # Not the model, so that neither its weights nor their optimizer slots come along.
        is_variable = isinstance(self._strength, tf.Variable | keras.Variable)
        return {"strength": libraries.unwrapped(self._strength)} if is_variable else {}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        return self._trackable_children().get(name)

    def _set_loss(self, loss: Callable[[], tf.Tensor] | None) -> None:
        if libraries.is_layer(self._model):
            libraries.of(self._model).set_extra_loss(self._model, self, loss)
        elif (graph := self._analysis.ranking.v1_graph) is not None:
            losses = graph.get_collection_ref(tf.compat.v1.GraphKeys.REGULARIZATION_LOSSES)
            losses[:] = [each for each in losses if each is not self._collected]
            if loss is not None:
                self._collected = loss()
                losses.append(self._collected)
        elif loss is not None:
            raise MorphtoolsError(
                f"{self._analysis.graph.name!r} has no list of losses to attach to. Add "
                "strength * term() to the loss in your training step."
            )

    def _check_trainable(self) -> None:
        trainable = {id(libraries.unwrapped(w)) for w in self._model.trainable_weights}
        scoring = self._analysis.ranking.scoring
        if not any(id(source.weight.variable) in trainable for source in scoring.sources):
            raise untrainable(scoring.needs, self._model.name)


def untrainable(needs: str, name: str) -> MorphtoolsError:
    """Returns the error for a model whose scores are all frozen."""
    return MorphtoolsError(
        f"No {needs} of model {name!r} is trainable, so the term would have no effect. Set "
        "trainable=True on the layers that should shrink."
    )


def parts_of(regularizer: Regularizer) -> tuple[Any, WeightAnalysis]:
    """Returns its model and its analysis, which are no part of the public interface."""
    return regularizer._model, regularizer._analysis


def _as_float32(strength: Any) -> Any:
    # A number stays one, so that it joins whichever graph the term is in.
    return float(strength) if isinstance(strength, numbers.Real) else tf.cast(strength, tf.float32)
