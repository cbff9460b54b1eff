"""Finds the channels whose number Python code holds, by trying small cuts, and pins them."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from morphtools.costs.network import Network
from morphtools.errors import OutOfMemoryError, RebuildError, first_line
from morphtools.frontend import keras_adapter
from morphtools.frontend.calls import Call
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import FlatGraph, Pin, Value, all_nodes
from morphtools.keras_compat import layer_kinds, libraries
from morphtools.keras_compat.protocols import RenamedError
from morphtools.surgery import proof, unseen_uses
from morphtools.surgery.editor import Editor
from morphtools.surgery.planning import Shapes, plan
from morphtools.surgery.surgery import Binding

Graph = TypeVar("Graph", bound=FlatGraph)


def pinned(graph: Graph, keep: np.ndarray | None = None, strict: bool = False) -> Graph:
    """Returns the graph with pins on what its Python code holds.

    Args:
        keep: A cut that has failed. By default a few channels of each width are tried.
        strict: Whether a model that cannot even be copied is an error, or is left as it is.
    """
    if not isinstance(graph, KerasGraph) or not (graph.code or keep is not None):
        return graph
    marked: Any = graph
    if keep is None:
        marked = dataclasses.replace(graph, pins=[*graph.pins, *unseen_uses.pins(graph)])
    search = _Search(marked, keep)
    if search.failure(None, search.families) is None:
        return marked
    if (failure := search.failure(None, [])) is not None:
        if strict:
            raise RebuildError(f"Model {graph.name!r} cannot be copied: {failure}")
        return marked
    return dataclasses.replace(marked, pins=[*marked.pins, *search.pins()])


class _Search:
    """Cuts copies of single layers and of the model, and traces them.

    Attributes:
        families: Those that are not known to be held.
    """

    def __init__(self, graph: KerasGraph, keep: np.ndarray | None) -> None:
        network = Network.of(graph)
        self._graph, self._channels = graph, network.channels
        channels = network.channels
        self._family_of = np.repeat(channels.families, channels.sizes)
        frozen = set(channels.families[list(channels.frozen)].tolist())
        made = set(channels.families[list(network.made_groups)].tolist()) - frozen
        self._goes = self._small_cut(sorted(made)) if keep is None else ~keep
        self.families: list[int] = np.unique(self._family_of[self._goes]).tolist()
        self._trains: dict[Call | None, bool] = {}

    def _small_cut(self, families: list[int]) -> np.ndarray:
        channels, goes = self._channels, np.zeros(self._channels.count, bool)
        for index, family in enumerate(families):
            for group in np.flatnonzero(channels.families == family):
                # Unequal numbers, since code may rely on two widths being equal.
                count = max(min(1 + index % 3, channels.sizes[group] - 2), 1)
                goes[channels.bounds[group + 1] - count : channels.bounds[group + 1]] = True
        owners = (*channels.weights.values(), *channels.values.values())
        for axis in {axis for each in owners for axis in each.values()}:
            if goes[axis.ids].all():
                goes[self._family_of == self._family_of[axis.ids[0]]] = False
        return goes

    def pins(self) -> list[Pin]:
        """Asks each layer that runs code, from the inside out, and at last the whole model."""
        pins, tried = [], set()
        calls = [c for c in self._graph.calls if c.name in self._graph.code and not c.is_part]
        for call in [*calls, None]:
            layer = self._graph.model if call is None else call.layer
            if call is not None and (layer is self._graph.model or id(layer) in tried):
                continue
            tried.add(id(layer))
            families = self.families if call is None else self._touched_by(call)

            def works(chosen: Sequence[int], call: Call | None = call) -> bool:
                return self.failure(call, chosen) is None

            if not families or works(families) or not works([]):
                continue
            held = set(families) - set(_largest(works, [], families, is_tried=True))
            self.families = [each for each in self.families if each not in held]
            pins.append(self._pin(call, held))
        return pins

    def _pin(self, call: Call | None, held: set[int]) -> Pin:
        """Pins the families that a call, or the whole model, fails without, and says why."""
        channels, is_held = self._channels, np.isin(self._family_of, list(held))
        positions = [
            (weight, index, np.flatnonzero(is_held[axis.ids]))
            for weight, axes in channels.weights.items()
            for index, axis in axes.items()
            if is_held[axis.ids].any()
        ]
        layer = self._graph.model if call is None else call.layer
        name = layer.name if call is None else call.name
        start = f"held by {name!r} ({type(layer).__name__})"
        if self.failure(call, sorted(held), checks_numbers=False) is not None:
            remedy = "take it from the input's shape"
            if layer_kinds.is_users(layer):
                remedy += ", or have attributes follow with morphtools.extend.register_attributes"
            return Pin(f"{start}, whose code fixes their number: {remedy}", positions=positions)
        own = (node for node in all_nodes(self._graph.nodes) if node.layer == name)
        if held <= set(channels.families[list(proof.reduced_groups(own, channels))].tolist()):
            return Pin(f"{start}, which averages across them", positions=positions, is_inexact=True)
        reason = f"{start}, whose code computes with their number: use a constant in its place"
        return Pin(reason, positions=positions)

    def _calls_within(self, call: Call) -> list[Call]:
        inside = set(map(id, libraries.sublayers(call.layer)[1:]))
        return [each for each in self._graph.calls if id(each.parent) in inside | {id(call.layer)}]

    def _touched_by(self, call: Call) -> list[int]:
        names = {call.name, *(each.name for each in self._calls_within(call))}
        nodes = (node for node in all_nodes(self._graph.nodes) if node.layer in names)
        values = [*call.inputs, *(value for node in nodes for value in node.outputs)]
        axes = {axis for value in values for axis in self._channels.values.get(value, {}).values()}
        touched = {int(self._channels.families[group]) for axis in axes for group in axis.groups}
        return [family for family in self.families if family in touched]

    def failure(
        self, call: Call | None, families: Sequence[int], checks_numbers: bool = True
    ) -> str | None:
        """Says what goes wrong in a call, or in the whole model, if these families are cut."""
        shapes = Shapes(self._channels, ~(self._goes & np.isin(self._family_of, families)))
        binding = Binding(plan(self._graph, shapes, {}), self._graph.model)
        try:
            with _quiet():
                editor = binding.copy(self._graph.model if call is None else call.layer)
                after = self._trace(call, shapes, editor, training=False)
                calls = self._graph.calls if call is None else [*self._calls_within(call), call]
                if (layer := proof.shared_weight(self._graph, after)) is not None:
                    return (
                        f"the code of {layer!r} reaches a weight through a global or a class "
                        "attribute. Keep that layer or weight in an attribute of the layer."
                    )
                layer = proof.mismatch(self._graph, calls, shapes, editor, after, checks_numbers)
                if layer is not None:
                    return f"a second trace of {layer!r} differs from the first."
                if families and self._can_train(call):
                    self._trace(call, shapes, editor, training=True)
        except (OutOfMemoryError, RenamedError):
            raise
        except Exception as error:  # The user's code may fail in any way.
            return first_line(error)
        return None

    def _can_train(self, call: Call | None) -> bool:
        if call not in self._trains:
            whole = Shapes(self._channels, np.ones(self._channels.count, bool))
            try:
                self._trace(call, whole, None, training=True)
                self._trains[call] = True
            except Exception:  # Then no cut is to blame.
                self._trains[call] = False
        return self._trains[call]

    def _trace(
        self, call: Call | None, shapes: Shapes, editor: Editor | None, training: bool
    ) -> Any:
        names = {} if editor is None else proof.names(self._graph, editor)
        original = self._graph.model if call is None else call.layer
        layer: Any = original if editor is None else editor.result
        if call is None:
            return keras_adapter.trace_at(layer, self._graph.input_specs, training, names)

        def spec(each: Any) -> Any:
            if not isinstance(each, Value):
                return each
            return tf.TensorSpec(None if each.shape is None else shapes.of(each), each.tensor.dtype)

        args, kwargs = tf.nest.map_structure(spec, call.arguments)
        if call.parent is None and editor is not None and not training:
            _check_declared_shapes(layer, args, kwargs, list(map(shapes.of, call.outputs)))
        kwargs = {**kwargs, "training": True} if training else kwargs
        return keras_adapter.trace_call(layer, args, kwargs, names)


def _check_declared_shapes(layer: Any, args: Any, kwargs: Any, planned: Sequence[Any]) -> None:
    """Raises if `compute_output_shape`, which a graph of layers goes by, gives an old width."""
    symbolic = libraries.of(layer).COPYING.symbolic
    args, kwargs = tf.nest.map_structure(
        lambda each: symbolic(each) if isinstance(each, tf.TensorSpec) else each, (args, kwargs)
    )
    declared = [each for each in keras.tree.flatten(layer(*args, **kwargs)) if each is not None]
    for tensor, shape in zip(declared, planned, strict=False):
        if shape and tensor.shape is not None:
            tf.TensorShape(tensor.shape)[1:].assert_is_compatible_with(shape[1:])


def _largest(
    works: Callable[[Sequence[int]], bool], safe: list[int], rest: list[int], is_tried: bool = False
) -> list[int]:
    """Returns `safe` and as many of `rest` as can be cut with it, by halving."""
    if not is_tried and works(safe + rest):
        return safe + rest
    if len(rest) == 1:
        return safe
    first, second = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    more = _largest(works, safe, first)
    return _largest(works, more, second, is_tried=len(more) == len(safe) + len(first))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The first trace has given them.
        yield
