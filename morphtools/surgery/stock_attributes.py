"""Brings the attributes of a stock layer, or of a subclass of one, in line with a cut."""

import itertools
import numbers
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from morphtools._util import tf_internals
from morphtools.keras_compat import layer_kinds, libraries, operations
from morphtools.keras_compat.protocols import Layer
from morphtools.surgery import operation_sizes
from morphtools.surgery.edits import Change, Edit, resized

# Takes the original, its copy with the new weights and sublayers, and the edit.
_Rule = Callable[[Layer, Layer, Edit], dict[str, Any]]


def update(layer: Layer, twin: Layer, edit: Edit) -> None:
    """Updates a copy, which has its new weights and sublayers already."""
    if operations.name(layer):
        changes = operation_sizes.attributes(layer, edit) if edit.outputs else {}
        vars(twin).update(changes)
        libraries.of(twin).COPYING.set_arguments(twin, changes)
        return
    _update_input_shapes(twin, edit)
    for kinds, rule in _RULES:
        if layer_kinds.is_a(layer, *kinds) or layer_kinds.kind(layer) in kinds:
            changes = {k: v for k, v in rule(layer, twin, edit).items() if k in vars(twin)}
            vars(twin).update(changes)
    for name, value in vars(twin).items() if edit.weights else ():
        # A constant initializer may hold an array of the old shape.
        if type(value).__name__ == "Constant" and not isinstance(value.value, numbers.Number):
            vars(twin)[name] = libraries.of(twin).LIBRARY.initializers.Zeros()


def _update_input_shapes(twin: Layer, edit: Edit) -> None:
    copying, changes = libraries.of(twin).COPYING, edit.inputs
    if layer_kinds.is_a(twin, *layer_kinds.CELLS) and 0 in edit.weights:
        (old, *_), (new, *_) = edit.weights[0]
        changes = [((None, old), (None, new))]
    unused = list(changes)

    def resize(shape: Any) -> Any:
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
    for index, spec in enumerate(tf.nest.flatten(own.get("_input_spec"))):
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


def _fits(shape: Any, old: Any) -> bool:
    pairs = zip(shape[1:], old[1:], strict=False)
    return len(shape) == len(old) and all(size in (None, seen) for size, seen in pairs)


def _has_channels(shape: Any, old: Any, new: Any) -> bool:
    sizes = zip(shape, old, new, strict=False)
    return len(shape) == len(old) and all(size == was for size, was, now in sizes if was != now)


def _map_shapes(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, tf.TensorShape):
        return nest if nest.rank is None else tf.TensorShape(function(tuple(nest.as_list())))
    if isinstance(nest, dict):
        return {key: _map_shapes(function, value) for key, value in nest.items()}
    if not isinstance(nest, list | tuple):
        return nest
    if all(isinstance(size, numbers.Integral | None) for size in nest):
        return function(tuple(nest))
    return (tuple if isinstance(nest, tuple) else list)(_map_shapes(function, x) for x in nest)


def _dense(layer: Layer, twin: Layer, edit: Edit) -> dict[str, Any]:
    return {"units": twin.kernel.shape[-1], "kernel_shape": tuple(twin.kernel.shape)}


def _convolution(layer: Layer, twin: Layer, edit: Edit) -> dict[str, Any]:
    kernel, axis = layer_kinds.output_kernel(twin)
    groups = getattr(layer, "groups", 1)
    if groups > 1 and layer.kernel.shape[-2] == 1:
        groups = groups * kernel.shape[axis] // layer.filters
    return {"filters": kernel.shape[axis], "groups": groups}


def _einsum(layer: Layer, twin: Layer, edit: Edit) -> dict[str, Any]:
    _, of_kernel, of_output = layer.equation.replace("->", ",").split(",")
    sizes = dict(zip(of_kernel, twin.kernel.shape, strict=True))
    changes = {"kernel_shape": tuple(twin.kernel.shape)}
    for name in {"partial_output_shape", "full_output_shape"} & vars(layer).keys():
        shape, labels = list(vars(layer)[name]), of_output.replace("...", "")
        start = len(shape) - len(labels)
        if of_output.endswith("..."):
            start = -(name == "partial_output_shape")
        for position, label in enumerate(labels, start):
            if label in sizes and position >= 0:
                shape[position] = sizes[label]
        changes[name] = tuple(shape)
    return changes


def _attention(layer: Layer, twin: Layer, edit: Edit) -> dict[str, Any]:
    kernels = {role: getattr(twin, f"_{role}_dense").kernel for role in ("query", "key", "value")}
    heads, _, *width = twin._output_dense.kernel.shape
    groups = kernels["key"].shape[1]
    changes = {"_num_heads": heads, "num_query_heads": heads, "num_key_value_heads": groups}
    changes |= {"num_repeats": heads // groups, "feature_dim": width[0]}
    if vars(layer).get("_output_shape") is not None or width != [kernels["query"].shape[0]]:
        changes["_output_shape"] = tuple(width)
    for role, kernel in kernels.items():
        if (shape := vars(layer).get(f"_{role}_shape")) is not None:
            changes[f"_{role}_shape"] = tf.TensorShape([*shape[:-1], kernel.shape[0]])
    return changes


def _group_norm(layer: Layer, twin: Layer, edit: Edit) -> dict[str, Any]:
    changes: list[Change] = [*edit.weights.values()]
    changes += [((old[layer.axis],), (new[layer.axis],)) for old, new in edit.inputs[:1]]
    ((old,), (new,)), *_ = changes or [((1,), (1,))]
    return {"groups": layer.groups * new // old}


def _cell(layer: Layer, twin: Layer, edit: Edit) -> dict[str, Any]:
    units = twin.recurrent_kernel.shape[0]
    states = units if isinstance(layer.state_size, int) else [units] * len(layer.state_size)
    return {"units": units, "output_size": units, "state_size": states}


def _recurrent(layer: Layer, twin: Layer, edit: Edit) -> dict[str, Any]:
    sizes = twin.cell.state_size
    specs = tf.nest.flatten(vars(twin).get("state_spec") or [])
    for spec, size in zip(specs, tf.nest.flatten(sizes), strict=False):
        spec.shape = (*spec.shape[:-1], size)
    return {"state_size": [sizes] if isinstance(sizes, int) else list(sizes)}


def _bidirectional(layer: Layer, twin: Layer, edit: Edit) -> dict[str, Any]:
    # tf_keras saves the layer that it was given, of which the two that run are copies.
    if "layer" in vars(twin):
        parts = map(libraries.sublayers, (twin.layer, twin.forward_layer))
        for given, running in zip(*parts, strict=True):
            vars(given).update({"units": running.units} if "units" in vars(given) else {})
    if vars(twin).get("_backward_layer_config"):
        config = tf_internals.untracked(twin._backward_layer_config) or twin._backward_layer_config
        name = config["config"]["name"]
        config["config"] = twin.backward_layer.get_config() | {"name": name}
    return {}


def _reshape(layer: Layer, twin: Layer, edit: Edit) -> dict[str, Any]:
    return {"target_shape": resized(layer.target_shape, edit.outputs[0])} if edit.outputs else {}


def _lambda(layer: Layer, twin: Layer, edit: Edit) -> dict[str, Any]:
    unused = list(edit.outputs)
    resize = lambda shape: resized(shape, unused.pop(0)) if unused else shape  # noqa: E731
    return {"_output_shape": _map_shapes(resize, twin._output_shape)}


def _batch_norm(layer: Layer, twin: Layer, edit: Edit) -> dict[str, Any]:
    return {"_param_shape": tuple(twin.moving_mean.shape)}


def _embedding(layer: Layer, twin: Layer, edit: Edit) -> dict[str, Any]:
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
    (("Reshape",), _reshape),
    (("Lambda",), _lambda),
    (layer_kinds.BATCH_NORMS, _batch_norm),
    (("Embedding",), _embedding),
]
