"""Makes the two thin layers that take the place of a factored one.

Their weights come and go as matrices, from what a layer sums over to what it makes.
"""

import math
import string
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from morphtools.channels.structure import Form
from morphtools.errors import MorphtoolsError
from morphtools.graph.flat import Shape
from morphtools.keras_compat import layer_kinds, libraries
from morphtools.keras_compat.protocols import Layer, Variable
from morphtools.surgery import factored_layer
from morphtools.surgery.plan import Edit

_CONVOLUTIONS = tuple(f"Conv{rank}D{end}" for rank in (1, 2, 3) for end in ("", "Transpose"))
_TABLES = ("ReversibleEmbedding", "Embedding")
_KINDS = ("Dense", "EinsumDense", *_TABLES, *_CONVOLUTIONS)


class Pair(NamedTuple):
    """`whole` runs `first` and then `second`. `head` is as in `Factored`."""

    whole: Layer
    first: Layer
    second: Layer
    head: Layer | None = None


def kind_of(layer: Layer) -> str:
    """Returns the stock class to factor a layer as, or "". A subclass must add nothing."""
    for each in type(layer).__mro__:
        if each.__module__.startswith(("keras.", "tf_keras.")):
            return each.__name__ if each.__name__ in _KINDS and "call" not in vars(layer) else ""
        if any(hasattr(member, "__get__") for member in vars(each).values()):
            break
    return ""


def is_table(layer: Layer) -> bool:
    """Returns whether a layer looks rows up."""
    return kind_of(layer) in _TABLES


def kernel_of(layer: Layer) -> Variable:
    """Returns the weight that is factored."""
    return layer.embeddings if is_table(layer) else layer.kernel


def forms(layer: Layer) -> list[Form]:
    """Returns the ways in which a layer can be split."""
    kind = kind_of(layer)
    if not kind or getattr(layer, "groups", 1) > 1 or not getattr(layer, "tie_weights", True):
        return []
    if kind == "EinsumDense":
        return ["channels"] if _labels(layer) else []
    if kind in ("Conv2D", "Conv3D") and 1 < layer.kernel.shape[0] < math.prod(layer.kernel_size):
        return ["channels", "axes"]
    return ["channels", "tied"] if kind == "ReversibleEmbedding" else ["channels"]


def axes(layer: Layer) -> tuple[list[int], list[int]]:
    """Returns the axes of the kernel that are summed over, and those that are made."""
    *window, before, last = range(len(kernel_of(layer).shape))
    if kind_of(layer) == "EinsumDense":
        _, of_kernel, of_output = layer.equation.replace("->", ",").split(",")
        made = [of_kernel.index(label) for label in of_output if label in of_kernel]
        return [axis for axis in range(last + 1) if axis not in made], made
    if kind_of(layer).endswith("Transpose"):
        return [*window, last], [before]
    return [*window, before], [last]


def matrix(layer: Layer, kernel: np.ndarray | None = None) -> np.ndarray:
    """Returns a layer's kernel, or an array that is laid out like it, as (input, output)."""
    summed, made = axes(layer)
    kernel = np.asarray(kernel_of(layer).numpy()) if kernel is None else kernel
    return kernel.transpose([*summed, *made]).reshape(math.prod(np.take(kernel.shape, summed)), -1)


def assign(layer: Layer, values: np.ndarray) -> None:
    """Undoes `matrix`."""
    order, kernel = [axis for part in axes(layer) for axis in part], kernel_of(layer)
    ordered = values.reshape([kernel.shape[axis] for axis in order])
    kernel.assign(ordered.transpose(np.argsort(order)).astype(np.float32))


def make(layer: Layer, edit: Edit) -> Pair:
    """Returns a layer's pair at the edit's rank. It has the layer's bias, and kernels of zeros."""
    rank, library = edit.rank or 0, libraries.of(layer).LIBRARY
    if edit.form not in forms(layer) or not edit.inputs or rank > min(sizes(layer, edit.form)):
        raise MorphtoolsError(f"{layer.name!r} cannot be factored to rank {rank} ({edit.form})")
    first, second = _parts(layer, rank, edit.form, "_second" * edit.is_stock)
    shape = _input_shape(layer, len(edit.inputs[0][1]))
    dtype = "int32" if is_table(layer) else layer.compute_dtype
    given, head = library.Input(shape[1:], dtype=dtype, name=f"{layer.name}_input"), None
    if edit.is_stock:
        whole = library.Sequential([given, first, second], name=layer.name)
    else:
        second(first(given))
        if edit.form == "tied":
            head = _like(layer, "Dense", "_head", units=rank, use_bias=False)
            head(library.Input((kernel_of(layer).shape[1],), name=given.name))
        whole = _factored_class(layer)(
            first, second, head, name=layer.name, dtype=layer.dtype_policy
        )
        whole.build(shape)
    whole.trainable = layer.trainable
    for part in filter(None, (first, second, head)):
        vars(part).update(_initializers(layer, part))
        if not kernel_of(layer).trainable and part.trainable:
            part.trainable = False
    if (bias := getattr(layer, "bias", None)) is not None:
        second.bias.assign(bias.numpy())
    return Pair(whole, first, second, head)


def sizes(layer: Layer, form: Form) -> tuple[int, int]:
    """Returns the shape of the matrix whose rank a form lowers."""
    shape = tuple(kernel_of(layer).shape)
    inputs, outputs = (math.prod(shape[axis] for axis in part) for part in axes(layer))
    moved = math.prod(shape[1:-2]) if form == "axes" else 1
    return inputs // moved, outputs * moved


def _factored_class(layer: Layer) -> type:
    if not libraries.is_tf_keras(layer):
        return factored_layer.Factored
    from morphtools.surgery import tf_keras_factored_layer

    return tf_keras_factored_layer.Factored


def _parts(layer: Any, rank: int, form: Form, suffix: str) -> tuple[Any, Any]:
    """In a class the second keeps the layer's name, by which LoRA finds its targets."""
    kind, width = kind_of(layer), sizes(layer, "channels")[1]
    ending = _attributes(layer, "activation", "activity_regularizer", "use_bias", "bias_axes")
    ending |= _attributes(layer, "bias_regularizer", "bias_constraint")
    if kind in _TABLES:
        own = _attributes(layer, "input_dim", "mask_zero", "reverse_dtype", "logit_soft_cap")
        return (
            _like(layer, kind, "_first", output_dim=rank, **own),
            _like(layer, "Dense", suffix, units=width, use_bias=False, **ending),
        )
    if kind == "Dense":
        return (
            _like(layer, kind, "_first", units=rank, use_bias=False),
            _like(layer, kind, suffix, units=width, **ending),
        )
    if kind == "EinsumDense":
        data, summed, made, result = _labels(layer)
        new = next(each for each in string.ascii_letters if each not in layer.equation)
        between = "".join(each for each in result if each not in made) + new
        known = _output_sizes(layer)
        shape = [known.get(each, rank) for each in between.replace("...", "_")[1:]]
        ending["output_shape"] = layer.partial_output_shape
        return (
            _like(
                layer,
                kind,
                "_first",
                equation=f"{data},{summed}{new}->{between}",
                output_shape=shape,
            ),
            _like(layer, kind, suffix, equation=f"{between},{new}{made}->{result}", **ending),
        )
    window = _attributes(layer, "kernel_size", "strides", "dilation_rate")
    shared = _attributes(layer, "data_format")
    one = _attributes(layer, "padding", "output_padding") | window
    two: dict[str, Any] = {"kernel_size": 1}
    if form == "axes":
        one |= {name: (each[0], *[1] * len(each[1:])) for name, each in window.items()}
        two = {name: (1, *each[1:]) for name, each in window.items()} | {"padding": layer.padding}
    plain = kind.removesuffix("Transpose")
    return (
        _like(layer, kind, "_first", filters=rank, use_bias=False, **shared, **one),
        _like(layer, plain, suffix, filters=width, **shared, **two, **ending),
    )


def _like(layer: Layer, kind: str, suffix: str, **arguments: Any) -> Any:
    """A penalty on both factors stands in for one on their product."""
    old, new = ("embeddings" if each in _TABLES else "kernel" for each in (kind_of(layer), kind))
    arguments[f"{new}_regularizer"] = getattr(layer, f"{old}_regularizer")
    arguments[f"{new}_initializer"] = "zeros"
    stock = getattr(libraries.of(layer).LIBRARY.layers, kind)
    return stock(name=layer.name + suffix, dtype=layer.dtype_policy, **arguments)


def _initializers(layer: Layer, part: Layer) -> Iterator[tuple[str, object]]:
    """Yields those for a model that is built again from its config."""
    old, new = ("embeddings" if is_table(each) else "kernel" for each in (layer, part))
    given = getattr(layer, f"{old}_initializer")
    if type(given).__name__ != "Constant":
        yield f"{new}_initializer", given


def _attributes(layer: Layer, *names: str) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in names if getattr(layer, name, None) is not None}


def _labels(layer: Layer) -> Any:
    """Returns those of an einsum's data, its summed axes, its made axes and its result, or None."""
    data, kernel, result = layer.equation.replace("->", ",").split(",")
    summed, made = ("".join(kernel[axis] for axis in part) for part in axes(layer))
    rest = [each for each in data if each not in summed]
    is_plain = sorted(rest) == sorted(each for each in result if each not in made)
    has_batch = data[0] == result[0] and data[0] in rest and not data.endswith(".")
    return (data, summed, made, result) if summed and made and is_plain and has_batch else None


def _output_sizes(layer: Layer) -> dict[str, int | None]:
    result = layer.equation.partition("->")[2].replace("...", "")
    return dict(zip(result[::-1], layer.partial_output_shape[::-1], strict=False))


def _input_shape(layer: Any, rank: int) -> Shape:
    """Leaves open all that the layer does."""
    kernel = tuple(kernel_of(layer).shape)
    if kind_of(layer) == "EinsumDense":
        data, of_kernel = layer.equation.partition("->")[0].replace("...", "").split(",")
        known = _output_sizes(layer) | dict(zip(of_kernel, kernel, strict=True))
        return (*[None] * (rank - len(data)), *map(known.get, data))
    shape: list[int | None] = [None] * rank
    if not is_table(layer):
        shape[layer_kinds.channel_axis(layer, rank) or 0] = kernel[axes(layer)[0][-1]]
    return tuple(shape)
