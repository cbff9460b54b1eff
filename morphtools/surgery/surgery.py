"""Rebuilds a Keras model with only the chosen channels. The original is never changed."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from morphtools.channels.channel_map import ChannelMap
from morphtools.channels.propagation import map_channels
from morphtools.errors import MorphtoolsError
from morphtools.frontend.calls import Call
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.keras_compat import libraries, operations
from morphtools.keras_compat.protocols import Layer, Model, Variable
from morphtools.surgery import layer_copies
from morphtools.surgery.layer_configs import Resizer
from morphtools.surgery.weight_slices import Kept, kept_parts, kept_shape, take


class Surgery:
    """One cut.

    Args:
        keep: The mask of channels that stay.
        added: By the id of a layer, new layers to put after it.
        dropped: The ids of layers to leave out.
        policy: A new dtype policy for the stock layers, but for those that give the outputs.

    Attributes:
        model: The smaller model, with its weights, not compiled.
        twins: Each weight that was carried over, with its copy.
        edits: By the id of a copy, what was done to its values after they were cut.
    """

    def __init__(
        self,
        graph: KerasGraph,
        channels: ChannelMap,
        keep: np.ndarray,
        added: Mapping[int, Sequence[Any]] | None = None,
        dropped: Container[int] = (),
        policy: str | None = None,
    ) -> None:
        self.twins: list[tuple[Any, Any]] = []
        self.edits: dict[int, list[Callable[[np.ndarray], np.ndarray]]] = {}
        self._added, self._dropped, self._policy = added or {}, dropped, policy
        self._graph, self._internals = graph, libraries.of(graph.model)
        self._kept = {id(w.variable): kept for w, kept in kept_parts(channels, keep).items()}
        self._resizer = Resizer(channels, keep, self._shape)
        self._copies: dict[int, Any] = {}
        self._uses = graph.uses()

        layers = filter(libraries.is_custom, libraries.sublayers(graph.model))
        classes = {type(layer).__name__: type(layer) for layer in layers}
        known = self._internals.LIBRARY.saving.custom_object_scope(classes)
        with graph.model.distribute_strategy.scope(), known:
            self.model = self._rebuild(graph.model, None)
            self._copy_state(graph.model)

    def kept(self, weight: Variable) -> Kept:
        """Returns the part that stays of one of the original's weights."""
        return self._kept.get(id(libraries.unwrapped(weight)), {})

    def copy_of(self, layer: Layer) -> Any:
        """Returns what one of the original's layers has become."""
        return self._copies[id(layer)]

    def edit(self, weight: Variable, change: Callable[[np.ndarray], np.ndarray]) -> None:
        """Changes the values of one of the new model's weights."""
        weight.assign(change(weight.numpy()))
        self.edits.setdefault(id(weight), []).append(change)

    def _rebuild(self, model: Model, arguments: Any) -> Any:
        """Rebuilds a model. A nested one takes its input widths from its `arguments`."""
        structure = self._internals.input_structure(model)
        originals = keras.tree.flatten(structure)
        given = originals if arguments is None else keras.tree.flatten(arguments)
        if isinstance(arguments, dict):
            names = structure if isinstance(structure, dict) else [x.name for x in originals]
            if set(names) <= set(arguments):
                order = sorted(names) if isinstance(structure, dict) else names
                given = keras.tree.flatten([arguments[key] for key in order])
        inputs = [self._input_like(*pair) for pair in zip(originals, given, strict=True)]
        sequential = self._internals.LIBRARY.Sequential
        if isinstance(model, sequential):
            # A dry run builds the layers and gives nested models their input widths.
            tensor = inputs[0]
            for layer in model.layers:
                tensor = self._call(layer, tensor)
            layers = [each for layer in model.layers for each in self._stand_ins(layer)]
            start = self._input_like(originals[0], given[0])
            copy = sequential([start, *layers], name=model.name)
        else:
            inputs = keras.tree.pack_sequence_as(structure, inputs)
            copy = self._internals.rewire(model, inputs, self._call)
        self._internals.copy_policy(model, copy)
        self._copies[id(model)] = copy
        return copy

    def _input_like(self, original: Any, given: Any) -> Any:
        shape = tuple(original.shape)
        if len(given.shape) == len(shape):
            pairs = zip(shape[1:], tuple(given.shape)[1:], strict=True)
            shape = (shape[0], *(old if None in (old, new) else new for old, new in pairs))
        return self._internals.input_like(original, shape)

    def _call(self, layer: Layer, *args: Any, **kwargs: Any) -> Any:
        if id(layer) in self._dropped:
            output = args[0] if args else kwargs["inputs"]
        else:
            call = self._graph.resizable.get(id(layer))
            if id(layer) not in self._copies:
                if libraries.is_layer_graph(layer):
                    self._rebuild(layer, args[0] if args else kwargs["inputs"])
                else:
                    self._copies[id(layer)] = self._copy_leaf(layer, call)
            if call is not None:
                args, kwargs = self._resizer.arguments(call, args, kwargs)
            with layer_copies.starting_at_zero(self._copies[id(layer)]):
                output = self._copies[id(layer)](*args, **kwargs)
            if call is not None and operations.name(layer):
                self._check_widths(call, output)
        for follower in self._added.get(id(layer), ()):
            output = follower(output)
        return output

    def _stand_ins(self, layer: Layer) -> list[Any]:
        own = [] if id(layer) in self._dropped else [self._copies[id(layer)]]
        return [*own, *self._added.get(id(layer), ())]

    def _copy_leaf(self, layer: Layer, call: Call | None) -> Any:
        # An operation of tf_keras gets its sizes with each call, and may have no config.
        if call is None or (operations.name(layer) and libraries.is_tf_keras(layer)):
            return layer_copies.unchanged(layer)
        is_cut = any(map(self.kept, libraries.weights_of(layer)))

        def changes(config: dict[str, Any]) -> dict[str, Any]:
            is_inner = "dtype" in config and set(call.outputs).isdisjoint(self._graph.ends[1])
            policy = {"dtype": self._policy} if self._policy and is_inner else {}
            return self._resizer.config_changes(call, config) | policy

        try:
            return layer_copies.resized(layer, changes, is_cut)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise layer_copies.cannot_copy(layer, str(error)) from error

    def _check_widths(self, call: Call, output: Any) -> None:
        """Catches an operation that holds a width in an argument that surgery does not know."""
        if self._uses[id(call.layer)] > 1:
            return
        for value, tensor in zip(call.outputs, keras.tree.flatten(output), strict=False):
            for axis, mask in self._resizer.masks(value).items():
                if tensor.shape[axis] not in (None, mask.sum()):
                    raise MorphtoolsError(
                        f"The operation {call.name!r} gives {tensor.shape[axis]} channels after "
                        f"the cut, where {mask.sum()} stay. Leave it whole: keep=[{call.name!r}]."
                    )

    def _shape(self, weight: Variable) -> list[int]:
        return kept_shape(weight.shape, self.kept(weight))

    def _copy_state(self, model: Model) -> None:
        # Parents come first, because setting `trainable` overwrites it on all children.
        for layer in libraries.sublayers(model):
            copy = self._copies.get(id(layer))
            if copy is None:
                continue
            if all(getattr(each, "seed_generator", None) for each in (layer, copy)):
                copy.seed_generator.state.assign(layer.seed_generator.state.numpy())
            if not libraries.weights_of(layer):
                continue
            if libraries.is_layer_graph(layer):
                copy.trainable = layer.trainable
                continue
            old, new = libraries.sublayers(layer), libraries.sublayers(copy)
            for old_part, new_part in zip(old, new, strict=False):
                new_part.trainable = old_part.trainable
            self._copy_weights(layer, copy)
            for part in new:
                if type(part).__name__ == "Normalization":
                    part.finalize_state()

    def _copy_weights(self, layer: Layer, copy: Any) -> None:
        olds, news = libraries.weights_of(layer), libraries.weights_of(copy)
        expected, found = list(map(self._shape, olds)), [list(weight.shape) for weight in news]
        if found != expected:
            cause = f"expected weights of shapes {expected}, found {found}."
            raise layer_copies.cannot_copy(layer, cause)
        for old, new in zip(olds, news, strict=True):
            new.assign(take(old.numpy(), self.kept(old)))
            if isinstance(old, keras.Variable):
                new.trainable = old.trainable
            self.twins.append((old, new))


def copy(graph: KerasGraph, channels: ChannelMap | None = None, **changes: Any) -> Surgery:
    """Copies a model with all its channels. `changes` are those of `Surgery`."""
    channels = channels or map_channels(graph)
    return Surgery(graph, channels, np.ones(channels.count, bool), **changes)
