"""Layers that stand in for Larq's, so that a .keras or .h5 file with them loads without Larq.

They compute what Larq's documents define. Every gradient is a plain straight-through estimate, so
to train with Larq's own, import Larq before loading.
"""

import functools
import re
from typing import Any

import tensorflow as tf

from morphtools.keras_compat import larq


def _dorefa(x: tf.Tensor, config: dict[str, Any]) -> tf.Tensor:
    levels = 2 ** config.get("k_bit", 2) - 1
    if config.get("mode") != "weights":
        return tf.round(levels * tf.minimum(tf.maximum(x, 0), 1)) / levels
    squashed = tf.tanh(x)
    share = tf.math.divide_no_nan(squashed, 2 * tf.reduce_max(tf.abs(squashed))) + 0.5
    return 2 * tf.round(levels * share) / levels - 1


def _quantize(kind: str, x: tf.Tensor, config: dict[str, Any]) -> tf.Tensor:
    if kind == "SteTern":
        by_mean = config.get("ternary_weight_networks")
        limit = 0.7 * tf.reduce_mean(tf.abs(x)) if by_mean else config.get("threshold_value", 0.05)
        return tf.cast(x >= limit, x.dtype) - tf.cast(-x >= limit, x.dtype)
    if kind == "DoReFa":
        return _dorefa(x, config)
    if kind == "SteHeaviside":
        return tf.cast(x > 0, x.dtype)
    sign = 2 * tf.cast(x >= 0, x.dtype) - 1
    if kind == "MagnitudeAwareSign":
        return sign * tf.reduce_mean(tf.abs(x), list(range(len(x.shape) - 1)))
    return sign


def hard_tanh(x: tf.Tensor) -> tf.Tensor:
    """Clips to the range from -1 to 1."""
    return tf.minimum(tf.maximum(x, -1), 1)


def leaky_tanh(x: tf.Tensor, alpha: float = 0.2) -> tf.Tensor:
    """Has the slope 1 from -1 to 1, and `alpha` outside."""
    return alpha * x + (1 - alpha) * hard_tanh(x)


@functools.cache
def stand_ins(library: Any) -> dict[str, Any]:
    """Returns Larq's classes and functions by name, for Keras 3 or for tf_keras."""
    quantizers = {name: _quantizer(library, name) for name in larq.QUANTIZERS}
    layers = {
        name: _layer(getattr(library.layers, stock), name, quantizers)
        for name, stock in larq.LAYERS.items()
        if hasattr(library.layers, stock)
    }

    class WeightClip(library.constraints.Constraint):
        def __init__(self, clip_value: float = 1) -> None:
            self.clip_value = clip_value

        def __call__(self, weight: Any) -> tf.Tensor:
            return tf.clip_by_value(weight, -self.clip_value, self.clip_value)

        def get_config(self) -> dict[str, Any]:
            return {"clip_value": self.clip_value}

    older = {f"{name}Quantizer": quantizers[name] for name in ("DoReFa", "NoOp")}
    others = {each.__name__: each for each in (hard_tanh, leaky_tanh)}
    classes = quantizers | older | {"WeightClip": WeightClip}
    # Larq also registers each of these in snake case.
    aliases = {re.sub("(?<!^)(?=[A-Z])", "_", k).lower(): kind for k, kind in classes.items()}
    aliases["dorefa_quantizer"] = quantizers["DoReFa"]
    return classes | aliases | layers | others


def _quantizer(library: Any, kind: str) -> type:
    class Quantizer(library.layers.Layer):
        def __init__(self, **config: Any) -> None:
            common = config.keys() & {"name", "trainable", "dtype"}
            super().__init__(**{key: config.pop(key) for key in common})
            self.settings = config

        def call(self, inputs: tf.Tensor) -> tf.Tensor:
            if kind == "NoOp":
                return inputs
            slope = hard_tanh(inputs)
            rounded = _quantize(kind, inputs, self.settings)
            return tf.stop_gradient(rounded) + (slope - tf.stop_gradient(slope))

        def get_config(self) -> dict[str, Any]:
            return super().get_config() | dict(self.settings)

    return type(kind, (Quantizer,), {"__module__": __name__})


def _layer(stock: Any, kind: str, quantizers: dict[str, type]) -> type:
    keys = ("input_quantizer", *larq.KERNELS.values())

    def build(entry: Any) -> Any:
        name = larq.quantizer_name(entry)
        if name is None:
            raise ValueError(f"Unknown quantizer {entry!r}.")
        return quantizers[name](**(entry["config"] if isinstance(entry, dict) else {}))

    class Quantized(stock):
        def __init__(self, **config: Any) -> None:
            own = {key: config.pop(key) for key in (*keys, "pad_values") if key in config}
            super().__init__(**config)
            # Behind functions, where Keras neither wraps nor saves them.
            built = {key: build(own[key]) for key in keys if own.get(key) is not None}
            self._own, self._quantizers = lambda: own, lambda: built

        def call(self, inputs: tf.Tensor) -> tf.Tensor:
            built, changes = self._quantizers(), {}
            if "input_quantizer" in built:
                inputs = built["input_quantizer"].call(inputs)
            for name, key in larq.KERNELS.items():
                if key in built:
                    held = next(n for n in (name, "_kernel", "kernel") if n in vars(self))
                    changes[held] = built[key].call(tf.cast(vars(self)[held], inputs.dtype))
            if (fill := self._own().get("pad_values")) and self.padding == "same":
                inputs, changes["padding"] = _padded(self, inputs, fill), "valid"
            view = object.__new__(stock)
            vars(view).update(vars(self) | changes)
            return stock.call(view, inputs)

        def get_config(self) -> dict[str, Any]:
            return super().get_config() | self._own()

    return type(kind, (Quantized,), {"__module__": __name__})


def _padded(layer: Any, inputs: tf.Tensor, fill: float) -> tf.Tensor:
    """Pads as padding="same" does, but not with zeros."""
    first = 1 if layer.data_format == "channels_last" else 2
    paddings = [[0, 0] for _ in inputs.shape]
    windows = zip(layer.kernel_size, layer.dilation_rate, layer.strides, strict=True)
    for axis, (size, dilation, stride) in enumerate(windows, first):
        length = inputs.shape[axis] or tf.shape(inputs)[axis]
        total = tf.maximum((size - 1) * dilation - (length - 1) % stride, 0)
        paddings[axis] = [total // 2, total - total // 2]
    return tf.pad(inputs, paddings, constant_values=fill)
