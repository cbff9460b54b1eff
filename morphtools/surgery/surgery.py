"""Copies a Keras model with only the chosen channels. The original is never changed."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from morphtools.channels.channel_map import ChannelMap
from morphtools.channels.propagation import map_channels
from morphtools.errors import RebuildError, first_line
from morphtools.frontend import keras_adapter
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Layer, Variable
from morphtools.surgery import edits, proof, record
from morphtools.surgery.editor import Editor
from morphtools.surgery.edits import Edit
from morphtools.surgery.weight_slices import Kept, kept_parts, take


class Cut:
    """What the mask `keep` means for each tensor, weight and layer of a model.

    Args:
        extra: By the id of a layer, a follower, a drop or a policy.
    """

    def __init__(
        self,
        graph: KerasGraph,
        channels: ChannelMap,
        keep: np.ndarray,
        extra: Mapping[int, Edit] | None = None,
    ) -> None:
        self.shapes = edits.Shapes(channels, keep)
        self._kept = {id(w.variable): kept for w, kept in kept_parts(channels, keep).items()}
        self.edits = edits.plan(graph, self.shapes, self._kept, extra or {})

    def kept(self, weight: Any) -> Kept:
        """Returns the part that stays of one of the original's weights."""
        return self._kept.get(id(libraries.unwrapped(weight)), {})

    def edit(self, layer: Layer) -> Editor:
        """Copies the model, or one of its layers, with the weights that stay."""
        return Editor(layer, self.edits, lambda weight, _: take(weight.numpy(), self.kept(weight)))


class Surgery:
    """One cut of a whole model. The arguments are those of `Cut`.

    Attributes:
        model: The smaller model. If the original is compiled so is this, with a new optimizer.
        twins: Each weight that was carried over, with its copy.
        edits: By the id of a copy, what was done to its values after they were cut.
    """

    def __init__(
        self,
        graph: KerasGraph,
        channels: ChannelMap,
        keep: np.ndarray,
        extra: Mapping[int, Edit] | None = None,
    ) -> None:
        self._graph, self._cut = graph, Cut(graph, channels, keep, extra)
        self.kept = self._cut.kept
        try:
            self._editor = self._cut.edit(graph.model)
        except Exception as error:  # The user's code may fail in any way.
            raise self._failure(first_line(error)) from error
        record.write(graph.model, self._cut.edits, self._editor)
        self.model = self._editor.result
        own = set(map(id, libraries.weights_of(self.model)))
        pairs = ((weight, self.copy_of(weight)) for weight in libraries.weights_of(graph.model))
        self.twins: list[tuple[Any, Any]] = [(old, new) for old, new in pairs if id(new) in own]
        self.edits: dict[int, list[Callable[[np.ndarray], np.ndarray]]] = {}

    def copy_of(self, part: Any) -> Any:
        """Returns what one of the original's layers or weights has become."""
        return self._editor.copies[id(part)]

    def edit(self, weight: Variable, change: Callable[[np.ndarray], np.ndarray]) -> None:
        """Changes the values of one of the new model's weights."""
        weight.assign(change(weight.numpy()))
        self.edits.setdefault(id(libraries.unwrapped(weight)), []).append(change)

    @functools.cached_property
    def proven(self) -> KerasGraph:
        """A trace of the new model, which has been checked against the plan."""
        graph, editor = self._graph, self._editor
        try:
            after = keras_adapter.trace_at(
                self.model, graph.input_specs, names=proof.names(graph, editor)
            )
        except Exception as error:
            raise self._failure(first_line(error)) from error
        if (
            name := proof.mismatch(graph, graph.calls, self._cut.shapes, editor, after)
        ) is not None:
            raise self._failure(f"a second trace of {name!r} differs from what was planned")
        return after

    def prove(self, run: proof.RunShapes) -> None:
        """Raises unless the cut is as planned. For stock layers, a run can take a trace's place."""
        if not run.are_as_planned(self._graph, self._cut.shapes, self._editor):
            self.proven  # noqa: B018

    def _failure(self, cause: str) -> RebuildError:
        return RebuildError(
            f"Model {self._graph.name!r} cannot be copied at the chosen widths: {cause}. Leave "
            "that layer whole with keep=[name]."
        )


def copy(
    graph: KerasGraph, channels: ChannelMap | None = None, extra: Mapping[int, Edit] | None = None
) -> Surgery:
    """Copies a model with all its channels."""
    channels = channels or map_channels(graph)
    return Surgery(graph, channels, np.ones(channels.count, bool), extra)
