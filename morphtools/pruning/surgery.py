"""Rebuilds a Keras 3 model with only the chosen channels. The original is never changed."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from morphtools.channels.channel_map import ChannelMap
from morphtools.errors import MorphtoolsError
from morphtools.graph import keras_internals, keras_layers
from morphtools.graph.flat import Weight
from morphtools.graph.keras_adapter import KerasGraph

_PLUGGABLE = ("activation", "constraint", "initializer", "regularizer")

# For each axis of a weight that shrinks, the positions that stay.
Kept = dict[int, np.ndarray]


def kept_parts(channels: ChannelMap, keep: np.ndarray) -> dict[Weight, Kept]:
    """Returns the part of each weight that stays under the mask `keep`."""
    parts = {}
    for weight, axes in channels.weights.items():
        masks = {index: keep[axis.ids] for index, axis in axes.items()}
        parts[weight] = {i: np.flatnonzero(mask) for i, mask in masks.items() if not mask.all()}
    return parts


def take(array: np.ndarray, kept: Kept) -> np.ndarray:
    """Returns the part of an array that stays."""
    for axis, indices in kept.items():
        array = np.take(array, indices, axis)
    return array


class Surgery:
    """One cut.

    Args:
        keep: The mask of channels that stay.
        added: By the id of a layer, new layers to put after it.
        dropped: The ids of layers to leave out.

    Attributes:
        model: The smaller model, with its weights, not compiled.
        twins: Each weight that was carried over, with its copy.
    """

    def __init__(
        self,
        graph: KerasGraph,
        channels: ChannelMap,
        keep: np.ndarray,
        added: Mapping[int, Sequence[keras.Layer]] | None = None,
        dropped: Container[int] = (),
    ) -> None:
        self._added, self._dropped = added or {}, dropped
        self.twins: list[tuple[keras.Variable, keras.Variable]] = []
        self._graph, self._channels, self._keep = graph, channels, keep
        self._kept = {id(w.variable): kept for w, kept in kept_parts(channels, keep).items()}
        self._copies: dict[int, Any] = {}

        layers = keras_internals.sublayers(graph.model)
        classes = {type(layer).__name__: type(layer) for layer in layers if _is_custom(layer)}
        with graph.model.distribute_strategy.scope(), keras.saving.custom_object_scope(classes):
            self.model = self._rebuild(graph.model, None)
            self._copy_state(graph.model)

    def kept(self, weight: keras.Variable) -> Kept:
        """Returns the part that stays of one of the original's weights."""
        return self._kept.get(id(weight.value), {})

    def copy_of(self, layer: keras.Layer) -> keras.Layer:
        """Returns what one of the original's layers has become."""
        return self._copies[id(layer)]

    def _rebuild(self, model: keras.Model, arguments: Any) -> keras.Model:
        """Rebuilds a model. A nested one takes its input widths from its `arguments`."""
        structure = keras_internals.input_structure(model)
        originals = keras.tree.flatten(structure)
        given = originals if arguments is None else keras.tree.flatten(arguments)
        if isinstance(structure, dict) and isinstance(arguments, dict):
            given = keras.tree.flatten({key: arguments[key] for key in structure})
        inputs = [_input_like(*pair) for pair in zip(originals, given, strict=True)]
        if isinstance(model, keras.Sequential):
            # A dry run builds the layers and gives nested models their input widths.
            tensor = inputs[0]
            for layer in model.layers:
                tensor = self._call(layer, tensor)
            layers = [each for layer in model.layers for each in self._stand_ins(layer)]
            copy = keras.Sequential([*inputs, *layers], name=model.name)
        else:
            copy = keras_internals.rewire(
                model, keras.tree.pack_sequence_as(structure, inputs), self._call
            )
        self._copies[id(model)] = copy
        return copy

    def _call(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if id(layer) not in self._copies and id(layer) not in self._dropped:
            if keras_internals.layer_graph(layer) is not None:
                self._rebuild(layer, args[0] if args else kwargs["inputs"])
            else:
                self._copies[id(layer)] = self._copy_leaf(layer)
        if id(layer) in self._dropped:
            output = args[0] if args else kwargs["inputs"]
        else:
            output = self._copies[id(layer)](*args, **kwargs)
        for follower in self._added.get(id(layer), ()):
            output = follower(output)
        return output

    def _stand_ins(self, layer: keras.Layer) -> list[keras.Layer]:
        own = [] if id(layer) in self._dropped else [self._copies[id(layer)]]
        return [*own, *self._added.get(id(layer), ())]

    def _copy_leaf(self, layer: Any) -> Any:
        can_change = id(layer) in self._graph.layer_outputs
        if not can_change and not getattr(layer, "variables", ()):
            # A Lambda's function or a lookup's vocabulary would not survive a config.
            return keras_internals.detached_copy(layer)
        try:
            config = layer.get_config()
            if not _is_custom(layer):
                config |= _live_objects(layer, config)
            if can_change:
                config |= self._new_widths(layer, config)
            return type(layer).from_config(config)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise _cannot_copy(layer, str(error)) from error

    def _new_widths(self, layer: Any, config: dict[str, Any]) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        if any(self.kept(each) for each in getattr(layer, "weights", ())):
            # A constant initializer may hold an array of the old shape.
            for name, value in config.items():
                if isinstance(value, keras.initializers.Constant) and np.ndim(value.value):
                    changes[name] = "zeros"
        key = keras_layers.width_key(layer)
        if key in ("filters", "units"):
            kernel, output_axis = keras_layers.output_kernel(layer)
            changes[key] = self._shape(kernel)[output_axis]
            if config.get("groups", 1) > 1 and kernel.shape[-2] == 1:
                changes["groups"] = config["groups"] * changes[key] // config[key]
        elif key is not None:
            (output,) = self._graph.layer_outputs[id(layer)]
            sizes = [int(size) for size in np.atleast_1d(config[key])]
            for index, axis in self._channels.values.get(output, {}).items():
                # Counted from the end: a Reshape layer's target leaves out the batch axis.
                position = index - len(output.shape or ())
                if -position <= len(sizes) and sizes[position] != -1:
                    sizes[position] = int(self._keep[axis.ids].sum())
            changes[key] = tuple(sizes)
        return changes

    def _shape(self, weight: keras.Variable) -> list[int]:
        kept = self.kept(weight)
        return [len(kept[i]) if i in kept else size for i, size in enumerate(weight.shape)]

    def _copy_state(self, model: keras.Model) -> None:
        # Parents come first, because setting `trainable` overwrites it on all children.
        for layer in keras_internals.sublayers(model):
            copy = self._copies.get(id(layer))
            if copy is None or not layer.variables:
                continue
            if keras_internals.layer_graph(layer) is not None:
                copy.trainable = layer.trainable
                continue
            old, new = keras_internals.sublayers(layer), keras_internals.sublayers(copy)
            for old_part, new_part in zip(old, new, strict=False):
                new_part.trainable = old_part.trainable
            self._copy_weights(layer, copy)
            for part in new:
                if isinstance(part, keras.layers.Normalization):
                    part.finalize_state()

    def _copy_weights(self, layer: keras.Layer, copy: keras.Layer) -> None:
        expected = [self._shape(weight) for weight in layer.weights]
        found = [list(weight.shape) for weight in copy.weights]
        if found != expected:
            raise _cannot_copy(layer, f"expected weights of shapes {expected}, found {found}.")
        for old, new in zip(layer.weights, copy.weights, strict=True):
            new.assign(take(old.numpy(), self.kept(old)))
            new.trainable = old.trainable
            self.twins.append((old, new))


def _is_custom(layer: Any) -> bool:
    return not type(layer).__module__.startswith("keras.")


def _live_objects(layer: Any, config: dict[str, Any]) -> dict[str, Any]:
    """Returns a stock layer's activation, regularizers and so on, which may be the user's own."""
    keys = [key for key in config if key.endswith(_PLUGGABLE) and hasattr(layer, key)]
    return {key: getattr(layer, key) for key in keys}


def _input_like(original: keras.KerasTensor, given: keras.KerasTensor) -> keras.KerasTensor:
    layer = keras_internals.input_layer(original)
    shape = original.shape
    if len(given.shape) == len(shape):
        pairs = zip(shape[1:], given.shape[1:], strict=True)
        shape = (shape[0], *(old if None in (old, new) else new for old, new in pairs))
    return keras.Input(
        batch_shape=shape,
        dtype=original.dtype,
        sparse=original.sparse,
        name=layer.name if isinstance(layer, keras.layers.InputLayer) else original.name,
        optional=getattr(layer, "optional", False),
    )


def _cannot_copy(layer: Any, cause: str) -> MorphtoolsError:
    return MorphtoolsError(
        f"Layer {layer.name!r} ({type(layer).__name__}) cannot be copied into the smaller model. "
        f"Its get_config and from_config must rebuild it. They failed with: {cause}"
    )
