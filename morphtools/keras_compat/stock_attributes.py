"""Brings the attributes of a stock layer, or of a subclass of one, in line with a cut."""

import itertools
import numbers
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from morphtools._util import tf_internals
from morphtools.graph.flat import Shape
from morphtools.keras_compat import layer_kinds, libraries
from morphtools.keras_compat.protocols import Layer, Nest
from morphtools.keras_compat.shape_changes import Change, Resizing, resized

# Takes the original, its copy with the new weights and sublayers, and the edit.
_Rule = Callable[[Layer, Layer, Resizing], dict[str, Any]]
# Sizes that only some classes, libraries or versions cache. Any other name must be there.
_IN_SOME_VERSIONS = (
    "groups",
    "kernel_shape",
    "output_size",
    "state_size",
    "_param_shape",
    "input_dim",
)


def update(layer: Layer, twin: Layer, edit: Resizing) -> None:
    """Updates a copy, which has its new weights and sublayers already."""
    _update_input_shapes(twin, edit)
    for kinds, rule in _RULES:
        if layer_kinds.is_a(layer, *kinds) or layer_kinds.kind(layer) in kinds:
            for name, value in rule(layer, twin, edit).items():
                if name in vars(twin) or name not in _IN_SOME_VERSIONS:
                    libraries.attribute(twin, name)
                    vars(twin)[name] = value
    for name, value in vars(twin).items() if edit.weights else ():
        # A constant initializer may hold an array of the old shape.
        if type(value).__name__ == "Constant" and not isinstance(value.value, numbers.Number):
            vars(twin)[name] = libraries.of(twin).LIBRARY.initializers.Zeros()


def _update_input_shapes(twin: Layer, edit: Resizing) -> None:
    copying, changes = libraries.of(twin).COPYING, edit.inputs
    if layer_kinds.is_a(twin, *layer_kinds.CELLS) and 0 in edit.weights:
        changes = [_step_change(twin, edit.weights[0])]
    unused = list(changes)

    def resize(shape: Shape) -> Shape:
        """Takes the first change that fits, since arguments come in the order of their shapes."""
        exact = (i for i, (old, _) in enumerate(unused) if _fits(shape, old))
        # A shared layer may have been built on another call, with other spatial sizes.
        by_channels = (i for i, change in enumerate(unused) if _has_channels(shape, *change))
        fitting = itertools.chain(exact, by_channels)
        return (
            shape if (index := next(fitting, None)) is None else resized(shape, unused.pop(index))
        )

    own = vars(twin)
    if own.get(copying.BUILD_SHAPES) is not None:
        own[copying.BUILD_SHAPES] = _map_shapes(resize, own[copying.BUILD_SHAPES])
    if own.get("_batch_input_shape") and changes:
        own["_batch_input_shape"] = resized(own["_batch_input_shape"], changes[0])
    for index, spec in enumerate(tf.nest.flatten(libraries.attribute(twin, "_input_spec"))):
        if spec is not None and index < len(changes):
            before, after = changes[index]
            spec.axes = {
                axis: after[axis]
                if -len(before) <= axis < len(before) and size == before[axis]
                else size
                for axis, size in spec.axes.items()
            }
            spec.shape = spec.shape and resized(spec.shape, changes[index])
        elif spec is not None and edit.weights and not changes:
            spec.axes = {}  # It was called out of sight, as inside a tf.function.


def _step_change(cell: Layer, kernel: Change) -> Change:
    """Returns the change of a cell's input, which no trace shows, from that of its kernel."""
    sizes = tuple(vars(cell).get("spatial_dims") or [None] * (len(kernel[0]) - 2))
    is_first = layer_kinds.state_axis(cell) == 1
    old, new = ((None, k[-2], *sizes) if is_first else (None, *sizes, k[-2]) for k in kernel)
    return old, new


def _fits(shape: Shape, old: Shape) -> bool:
    pairs = zip(shape[1:], old[1:], strict=False)
    return len(shape) == len(old) and all(size in (None, seen) for size, seen in pairs)


def _has_channels(shape: Shape, old: Shape, new: Shape) -> bool:
    sizes = zip(shape, old, new, strict=False)
    return len(shape) == len(old) and all(size == was for size, was, now in sizes if was != now)


def _map_shapes(function: Callable[[Shape], Shape], nest: Nest) -> Nest:
    if isinstance(nest, tf.TensorShape):
        return nest if nest.rank is None else tf.TensorShape(function(tuple(nest.as_list())))
    if isinstance(nest, dict):
        return {key: _map_shapes(function, value) for key, value in nest.items()}
    if not isinstance(nest, list | tuple):
        return nest
    if all(isinstance(size, numbers.Integral | None) for size in nest):
        return function(tuple(nest))
    return (tuple if isinstance(nest, tuple) else list)(_map_shapes(function, x) for x in nest)


def _dense(layer: Layer, twin: Layer, edit: Resizing) -> dict[str, Any]:
    return {"units": twin.kernel.shape[-1], "kernel_shape": tuple(twin.kernel.shape)}


def _convolution(layer: Layer, twin: Layer, edit: Resizing) -> dict[str, Any]:
    kernel, axis = layer_kinds.output_kernel(twin)
    groups = getattr(layer, "groups", 1)
    if groups > 1 and layer.kernel.shape[-2] == 1:
        groups = groups * kernel.shape[axis] // layer.filters
    return {"filters": kernel.shape[axis], "groups": groups}


def _einsum(layer: Layer, twin: Layer, edit: Resizing) -> dict[str, Any]:
    _, of_kernel, of_output = layer.equation.replace("->", ",").split(",")
    sizes = dict(zip(of_kernel, twin.kernel.shape, strict=True))
    changes = {"kernel_shape": tuple(twin.kernel.shape)}
    for name in {"partial_output_shape", *{"full_output_shape"} & vars(layer).keys()}:
        shape, labels = list(libraries.attribute(layer, name)), of_output.replace("...", "")
        start = len(shape) - len(labels)
        if of_output.endswith("..."):
            start = -(name == "partial_output_shape")
        for position, label in enumerate(labels, start):
            if label in sizes and position >= 0:
                shape[position] = sizes[label]
        changes[name] = tuple(shape)
    return changes


def _attention(layer: Layer, twin: Layer, edit: Resizing) -> dict[str, Any]:
    roles = "query", "key", "value", "output"
    *inputs, output = (layer_kinds.projection(twin, role, False).kernel for role in roles)
    key, by_head = (layer_kinds.projection(twin, role).kernel for role in ("key", "output"))
    changes: dict[str, Any]
    kernels, heads = dict(zip(roles, inputs, strict=False)), by_head.shape[0]
    width = list(output.shape[2 if output is by_head else 1 :])
    if layer_kinds.is_a(layer, "GroupedQueryAttention"):
        groups = key.shape[1]
        changes = {"num_query_heads": heads, "num_key_value_heads": groups}
        return changes | {"num_repeats": heads // groups, "feature_dim": width[0]}
    changes = {"_num_heads": heads}
    if libraries.attribute(layer, "_output_shape") is not None or width != [inputs[0].shape[0]]:
        changes["_output_shape"] = tuple(width)
    for role, kernel in kernels.items():
        if (shape := vars(layer).get(f"_{role}_shape")) is not None:
            changes[f"_{role}_shape"] = tf.TensorShape([*shape[:-1], kernel.shape[0]])
    return changes


def _group_norm(layer: Layer, twin: Layer, edit: Resizing) -> dict[str, Any]:
    changes: list[Change] = [*edit.weights.values()]
    changes += [((old[layer.axis],), (new[layer.axis],)) for old, new in edit.inputs[:1]]
    ((old,), (new,)), *_ = changes or [((1,), (1,))]
    return {"groups": 1 if layer.groups == 1 else layer.groups * (new or 1) // (old or 1)}


def _cell(layer: Layer, twin: Layer, edit: Resizing) -> dict[str, Any]:
    units = twin.recurrent_kernel.shape[-2]
    states = units if isinstance(layer.state_size, int) else [units] * len(layer.state_size)
    if layer_kinds.is_a(layer, "ConvLSTMCell"):
        shape = tuple(twin.kernel.shape)
        changes = {"filters": units, "kernel_shape": shape, "input_dim": shape[-2]}
        return changes if layer.state_size == -1 else changes | {"state_size": states}
    return {"units": units, "output_size": units, "state_size": states}


def _recurrent(layer: Layer, twin: Layer, edit: Resizing) -> dict[str, Any]:
    sizes = twin.cell.state_size
    specs = tf.nest.flatten(vars(twin).get("state_spec") or [])
    for spec, size in zip(specs, tf.nest.flatten(sizes), strict=False):
        shape = list(spec.shape)
        shape[layer_kinds.state_axis(twin.cell)] = size
        spec.shape = tuple(shape)
    return {"state_size": [sizes] if isinstance(sizes, int) else list(sizes)}


def _bidirectional(layer: Layer, twin: Layer, edit: Resizing) -> dict[str, Any]:
    # tf_keras saves the layer that it was given, of which the two that run are copies.
    if "layer" in vars(twin):
        parts = map(libraries.sublayers, (twin.layer, twin.forward_layer))
        for given, running in zip(*parts, strict=True):
            widths = {"filters", "units"} & vars(given).keys()
            vars(given).update({name: getattr(running, name) for name in widths})
    if stored := vars(twin).get("_backward_layer_config"):
        config = tf_internals.untracked(stored) or stored
        name = config["config"]["name"]
        config["config"] = twin.backward_layer.get_config() | {"name": name}
    return {}


def _spectral_norm(layer: Layer, twin: Layer, edit: Resizing) -> dict[str, Any]:
    return {"kernel_shape": list(twin.kernel.shape)}


def _reshape(layer: Layer, twin: Layer, edit: Resizing) -> dict[str, Any]:
    return {"target_shape": resized(layer.target_shape, edit.outputs[0])} if edit.outputs else {}


def _lambda(layer: Layer, twin: Layer, edit: Resizing) -> dict[str, Any]:
    unused = list(edit.outputs)
    resize = lambda shape: resized(shape, unused.pop(0)) if unused else shape  # noqa: E731
    return {"_output_shape": _map_shapes(resize, libraries.attribute(twin, "_output_shape"))}


def _batch_norm(layer: Layer, twin: Layer, edit: Resizing) -> dict[str, Any]:
    return {"_param_shape": tuple(twin.moving_mean.shape)}


def _embedding(layer: Layer, twin: Layer, edit: Resizing) -> dict[str, Any]:
    return {"output_dim": twin.embeddings.shape[1]} if edit.weights else {}


_RULES: list[tuple[tuple[str, ...], _Rule]] = [
    (("Dense",), _dense),
    (layer_kinds.CONVOLUTIONS, _convolution),
    (("EinsumDense",), _einsum),
    (layer_kinds.ATTENTION, _attention),
    (("GroupNormalization",), _group_norm),
    (layer_kinds.CELLS, _cell),
    (layer_kinds.RECURRENT, _recurrent),
    (("Bidirectional",), _bidirectional),
    (("SpectralNormalization",), _spectral_norm),
    (("Reshape",), _reshape),
    (("Lambda",), _lambda),
    (layer_kinds.BATCH_NORMS, _batch_norm),
    (("Embedding",), _embedding),
]
