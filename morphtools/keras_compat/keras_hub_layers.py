"""What surgery needs to know of KerasHub, which is never imported here."""

import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import keras

from morphtools.graph.flat import Shape
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Layer

PACKAGE = "keras_hub"

# What its attention layers call their numbers of heads.
_QUERY_HEADS = ("num_attention_heads", "num_heads", "num_query_heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads")
_REPEATS = ("num_key_value_groups",)


def has_layer(module: str, name: str) -> bool:
    """Returns whether a class is one of KerasHub's layers, of which it registers only some."""
    found = getattr(sys.modules.get(module), name, None) if module.startswith(f"{PACKAGE}.") else 0
    return isinstance(found, type) and issubclass(found, keras.Layer) and found.__module__ == module


def backbone_of(model: Layer) -> Any:
    """Returns a task's backbone, a backbone itself, or None for any other model."""
    found = getattr(model, "backbone", model)
    is_preset = all(hasattr(each, "save_to_preset") for each in (model, found))
    return found if is_preset else None


def with_backbone(model: Any, backbone: Layer) -> Any:
    """Builds a task anew around another backbone. For a model that is one, returns the other."""
    if backbone_of(model) is model:
        return backbone
    own = type(model).get_config(model)
    return type(model).from_config(own | {"backbone": backbone, "preprocessor": model.preprocessor})


def projection(layer: Layer, role: str) -> Any:
    """Returns an attention layer's "query" or "key" projection to (heads, depth), if it has one."""
    for name in (f"_{role}_dense", f"{role}_dense", f"{role}_proj", f"{role[0]}_proj"):
        found = vars(layer).get(name)
        found = libraries.ends(found)[1] if isinstance(found, keras.Layer) else None
        if len(getattr(found, "partial_output_shape", ())) == 3:
            return found
    return None


def takes_cache(layer: Layer) -> bool:
    """Returns whether this is an attention layer that `generate` hands its keys and values."""
    is_hubs = any(each.__module__.startswith(PACKAGE) for each in type(layer).__mro__)
    is_attention = is_hubs and type(layer).__name__.endswith("Attention")
    return is_attention and "cache" in inspect.signature(type(layer).call).parameters


def follow(layer: Layer, input_shapes: Sequence[Shape]) -> dict[str, Any]:
    """Returns the widths that a layer holds in attributes after a cut, such as its heads."""
    if type(layer).__name__ == "SpatialPyramidPooling":
        return {"num_channels": vars(layer)["projection"].layers[0].filters}
    if type(layer).__name__.endswith("MBConvBlock"):
        return {"filters": vars(layer)["se_conv2"].filters}
    query, key = projection(layer, "query"), projection(layer, "key")
    if query is None or key is None:
        return {}
    queries, keys = query.partial_output_shape[-2], key.partial_output_shape[-2]
    counts = (_QUERY_HEADS, queries), (_KEY_HEADS, keys), (_REPEATS, queries // keys)
    return {name: count for names, count in counts for name in names if name in vars(layer)}


def adapt_cache(layer: Layer) -> None:
    """Makes an attention layer that has lost heads use its part of a full-sized cache.

    `generate` makes one cache for all layers, from the number of heads in the backbone's config.
    """
    if not takes_cache(layer) or projection(layer, "key") is None:
        return
    own_call = type(layer).call.__get__(layer)

    @functools.wraps(own_call)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(own_call).bind(*args, **kwargs)
        cache = bound.arguments.get("cache")
        heads = projection(layer, "key").partial_output_shape[-2]
        if cache is None or cache.shape[-2] == heads:
            return own_call(*args, **kwargs)
        bound.arguments["cache"] = cache[..., :heads, :]
        *outputs, updated = own_call(*bound.args, **bound.kwargs)
        return *outputs, keras.ops.concatenate([updated, cache[..., heads:, :]], axis=-2)

    vars(layer)["call"] = call


def example_shape(model: Layer, shape: Shape) -> Shape:
    """Fills the open sizes of one example's shape in from the model's preprocessor."""
    preprocessor = getattr(model, "preprocessor", None)
    if None not in shape or preprocessor is None:
        return shape
    if shape == (None,):
        return (getattr(preprocessor, "sequence_length", None),)
    size = getattr(preprocessor, "image_size", None)
    return (*size, shape[2]) if size and shape[:2] == (None, None) and len(shape) == 3 else shape
