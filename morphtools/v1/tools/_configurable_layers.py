"""Keras layers that take their widths from a learned structure.

They are layers of `tf.keras`: Keras 3, or tf_keras with TF_USE_LEGACY_KERAS=1.
"""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from morphtools.errors import MorphtoolsError
from morphtools.v1.tools import _layers
from morphtools.v1.tools._parameterization import (
    VANISHED,
    FallbackRule,
    is_vanished,
    to_rule,
    width_for,
)
from morphtools.v1.tools.structure_exporter import get_remove_common_prefix_fn


class _Configurable:
    """Looks its width up when it is first called, since that is when its name scope is known."""

    _width_attribute: str
    _op_suffixes: tuple[str, ...]
    name: str
    built: bool

    def __init__(
        self,
        sentinel: Any = None,
        parameterization: Mapping[str, int] | None = None,
        constructed_ops: dict[str, int] | None = None,
        is_strict: bool = False,
        **layer_kwargs: Any,
    ) -> None:
        if sentinel is not None:
            raise MorphtoolsError(f"{type(self).__name__} takes keyword arguments only.")
        super().__init__(**layer_kwargs)
        rule = FallbackRule.strict if is_strict else FallbackRule.pass_through

        # A closure, because Keras would replace a dict attribute with a tracked copy.
        def choose(names: list[str], default: int) -> int:
            name, width = width_for(names, default, parameterization or {}, rule)
            if constructed_ops is not None:
                constructed_ops[name] = width
            return width

        self._choose = choose

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        width = getattr(self, self._width_attribute)
        if not self.built:
            prefix = self._next_scope(takes_it=False)
            names = [f"{prefix}/{suffix}" for suffix in self._op_suffixes] + [prefix]
            width = self._choose(names, width)
        if not width or is_vanished(inputs):
            # So that later layers of this name keep the scopes that they had in the wide model.
            self._next_scope(takes_it=True)
            return VANISHED
        setattr(self, self._width_attribute, width)
        return super().__call__(inputs, *args, **kwargs)  # type: ignore[misc]

    def _next_scope(self, takes_it: bool) -> str:
        """Returns the name scope of the next call. A v1 graph numbers those of one name."""
        # Keras 3 opens several scopes for one call, so their numbers do not count layers.
        if isinstance(self, keras.Layer) or tf.compat.v1.executing_eagerly_outside_functions():
            return "/".join(filter(None, [tf.get_current_name_scope(), self.name]))
        return str(tf.compat.v1.get_default_graph().unique_name(self.name, takes_it))


class ConfigurableConv2D(_Configurable, tf.keras.layers.Conv2D):
    """A Conv2D with the `filters` that `parameterization` gives it."""

    _width_attribute = "filters"
    _op_suffixes = ("Conv2D", "ConfigurableConv2D", "convolution")


class ConfigurableSeparableConv2D(_Configurable, tf.keras.layers.SeparableConv2D):
    """A SeparableConv2D with the `filters` that `parameterization` gives it."""

    _width_attribute = "filters"
    _op_suffixes = ("separable_conv2d",)


class ConfigurableDense(_Configurable, tf.keras.layers.Dense):
    """A Dense layer with the `units` that `parameterization` gives it."""

    _width_attribute = "units"
    _op_suffixes = ("Tensordot/MatMul", "MatMul")


class PassThroughKerasLayerWrapper:
    """Calls a layer on those of its inputs that have not vanished."""

    def __init__(self, keras_layer_class: type, *args: Any, **kwargs: Any) -> None:
        self._layer = keras_layer_class(*args, **kwargs)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, list | tuple):
            inputs = [each for each in inputs if not is_vanished(each)]
            if len(inputs) < 2:
                return inputs[0] if inputs else VANISHED
        return VANISHED if is_vanished(inputs) else self._layer(inputs, *args, **kwargs)


_CONFIGURABLE = {
    "Conv2D": (ConfigurableConv2D, ("filters", "kernel_size", "strides", "padding")),
    "SeparableConv2D": (
        ConfigurableSeparableConv2D,
        ("filters", "kernel_size", "strides", "padding"),
    ),
    "Dense": (ConfigurableDense, ("units", "activation", "use_bias")),
}
_WRAPPED = ("Activation", "Add", "BatchNormalization", "Concatenate", "Multiply", "UpSampling2D")


def hijack_keras_module(
    parameterization_or_file: Any,
    module: Any,
    fallback_rule: FallbackRule | str = FallbackRule.pass_through,
    remove_common_prefix: bool = False,
    keep_first_channel_alive: bool = True,
) -> tuple[collections.OrderedDict[str, int], dict[str, Any]]:
    """Replaces the layer classes that a module names with configurable ones.

    Args:
        parameterization_or_file: Widths by op name, or the path of a file of them.
        module: The module that builds the model.
        fallback_rule: What to do about a layer with no width. "zero" acts as "pass_through".
        remove_common_prefix: Whether to drop a first name component that all ops share.
        keep_first_channel_alive: Whether to raise widths of 0 to 1.

    Returns:
        The widths used, filled in as layers are built, and what to give to
        `recover_module_functions`.
    """
    widths = _layers.read_widths(parameterization_or_file) or {}
    rename = get_remove_common_prefix_fn(widths if remove_common_prefix else ())
    constructed_ops: collections.OrderedDict[str, int] = collections.OrderedDict()
    settings: dict[str, Any] = {
        "parameterization": {
            rename(k): max(n, int(keep_first_channel_alive)) for k, n in widths.items()
        },
        "constructed_ops": constructed_ops,
        "is_strict": to_rule(fallback_rule) is FallbackRule.strict,
    }

    def configured(name: str, /, *args: Any, **kwargs: Any) -> Any:
        kind, positional = _CONFIGURABLE[name]
        if len(args) > len(positional):
            raise MorphtoolsError(f"Give {name} its arguments after {positional[-1]} by keyword.")
        return kind(**settings, **dict(zip(positional, args, strict=False)), **kwargs)

    names = [name for name in (*_CONFIGURABLE, *_WRAPPED) if hasattr(module, name)]
    originals = {name: getattr(module, name) for name in names}
    for name, original in originals.items():
        if name in _CONFIGURABLE:
            setattr(module, name, functools.partial(configured, name))
        else:
            setattr(module, name, functools.partial(PassThroughKerasLayerWrapper, original))
    return constructed_ops, originals
