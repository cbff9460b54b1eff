"""Builds a tf-slim or Keras model at the widths of a learned structure."""

import collections
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
import tf_slim as slim

from morphtools.errors import MorphtoolsError
from morphtools.v1.tools import _layers, _parameterization
from morphtools.v1.tools._configurable_layers import (
    ConfigurableConv2D,
    ConfigurableDense,
    ConfigurableSeparableConv2D,
    PassThroughKerasLayerWrapper,
    hijack_keras_module,
)
from morphtools.v1.tools._parameterization import VANISHED, FallbackRule, is_vanished

__all__ = [
    "DEFAULT_FUNCTION_DICT",
    "VANISHED",
    "ConfigurableConv2D",
    "ConfigurableDense",
    "ConfigurableOps",
    "ConfigurableSeparableConv2D",
    "FallbackRule",
    "PassThroughKerasLayerWrapper",
    "decorator_from_parameterization_file",
    "get_function_dict",
    "hijack_keras_module",
    "hijack_module_functions",
    "is_vanished",
    "recover_module_functions",
]

Functions = Mapping[str, Callable[..., Any]]

DEFAULT_FUNCTION_DICT: Functions = {
    "add_n": tf.add_n,
    "avg_pool2d": slim.avg_pool2d,
    "batch_norm": slim.batch_norm,
    "concat": tf.concat,
    "conv2d": slim.conv2d,
    "fully_connected": slim.fully_connected,
    "max_pool2d": slim.max_pool2d,
    "separable_conv2d": slim.separable_conv2d,
}
# MorphNet exports the widths of these two, and has no way to apply them.
_MORE_FUNCTIONS: Functions = {"conv2d_transpose": slim.conv2d_transpose, "conv3d": slim.conv3d}

# What each method's op is called, after its scope.
_OP_NAMES = {
    "conv2d": ["Conv2D"],
    "conv2d_transpose": ["conv2d_transpose", "conv2d_transpose_1"],  # Numbered in some graphs.
    "conv3d": ["Conv3D"],
    "fully_connected": ["MatMul"],
    "separable_conv2d": ["separable_conv2d"],
}
# The scope that a function of tf-slim or of tf.layers opens when it is given none.
_DEFAULT_SCOPES = {
    "convolution2d": "Conv",
    "convolution3d": "Conv",
    "convolution2d_transpose": "Conv2d_transpose",
    "separable_convolution2d": "SeparableConv2d",
    **{name: name for name in ("conv2d", "dense", "fully_connected", "separable_conv2d")},
}


def get_function_dict(overrides: Functions | None = None) -> dict[str, Callable[..., Any]]:
    """Returns a copy of `DEFAULT_FUNCTION_DICT`, with `overrides` applied."""
    return {**DEFAULT_FUNCTION_DICT, **(overrides or {})}


class ConfigurableOps:
    """Stands in for tf-slim's functions, and gives each layer the width that it has learnt.

    A layer of width 0 returns `VANISHED`, which the other methods pass on or leave out. Used as a
    context manager around the model builder, it calls `check_all_used` at the end.

    Args:
        parameterization: Widths by op name.
        function_dict: The functions to call, by the names of the methods.
        fallback_rule: What to do about a layer with no width.
    """

    def __init__(
        self,
        parameterization: Mapping[str, int] | None = None,
        function_dict: Functions | None = None,
        fallback_rule: FallbackRule | str = FallbackRule.pass_through,
    ) -> None:
        self._parameterization = parameterization or {}
        self._functions = {**_MORE_FUNCTIONS, **(function_dict or DEFAULT_FUNCTION_DICT)}
        self._rule = _parameterization.to_rule(fallback_rule)
        self._constructed_ops: collections.OrderedDict[str, int] = collections.OrderedDict()
        self._default_scopes: collections.Counter[str] = collections.Counter()

    @property
    def parameterization(self) -> Mapping[str, int]:
        """The widths that were given."""
        return self._parameterization

    @property
    def constructed_ops(self) -> collections.OrderedDict[str, int]:
        """The width that each layer was built with, by op name."""
        return self._constructed_ops

    def check_all_used(self) -> None:
        """Raises, with the nearest name, if a width was for an op that has not been built."""
        _parameterization.check_all_used(self._parameterization, self._constructed_ops)

    def __enter__(self) -> "ConfigurableOps":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self.check_all_used()

    @slim.add_arg_scope
    def conv2d(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the arguments of the wrapped function, as do all the methods below."""
        return self._layer("conv2d", args, kwargs)

    @slim.add_arg_scope
    def conv2d_transpose(self, *args: Any, **kwargs: Any) -> Any:
        return self._layer("conv2d_transpose", args, kwargs)

    @slim.add_arg_scope
    def conv3d(self, *args: Any, **kwargs: Any) -> Any:
        return self._layer("conv3d", args, kwargs)

    @slim.add_arg_scope
    def separable_conv2d(self, *args: Any, **kwargs: Any) -> Any:
        return self._layer("separable_conv2d", args, kwargs)

    @slim.add_arg_scope
    def fully_connected(self, *args: Any, **kwargs: Any) -> Any:
        inputs = _inputs(args, kwargs)
        if not is_vanished(inputs) and inputs.shape.rank != 2:
            raise MorphtoolsError(
                f"fully_connected needs an input of rank 2, found {inputs.shape}. Flatten it, or "
                "use a 1x1 conv2d."
            )
        return self._layer("fully_connected", args, kwargs)

    @slim.add_arg_scope
    def avg_pool2d(self, *args: Any, **kwargs: Any) -> Any:
        return self._follower("avg_pool2d", args, kwargs)

    @slim.add_arg_scope
    def max_pool2d(self, *args: Any, **kwargs: Any) -> Any:
        return self._follower("max_pool2d", args, kwargs)

    @slim.add_arg_scope
    def batch_norm(self, *args: Any, **kwargs: Any) -> Any:
        return self._follower("batch_norm", args, kwargs)

    def concat(self, *args: Any, **kwargs: Any) -> Any:
        return self._join("concat", "values", args, kwargs)

    def add_n(self, *args: Any, **kwargs: Any) -> Any:
        return self._join("add_n", "inputs", args, kwargs)

    def _function(self, method: str) -> Callable[..., Any]:
        if method not in self._functions:
            raise KeyError(f"function_dict has no {method!r}.")
        return self._functions[method]

    def _follower(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = self._function(method)
        return VANISHED if is_vanished(_inputs(args, kwargs)) else function(*args, **kwargs)

    def _join(self, method: str, key: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = self._function(method)
        parts, rest = (args[0], args[1:]) if args else (kwargs.pop(key), ())
        left = [part for part in parts if not is_vanished(part)]
        return function(left, *rest, **kwargs) if left else VANISHED

    def _layer(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = self._function(method)
        key = next((each for each in ("num_outputs", "filters", "units") if each in kwargs), None)
        default = kwargs[key] if key else args[1] if len(args) > 1 else None
        scope, is_default = self._scope(function, kwargs)
        if default is None:  # A depthwise conv, whose input sets its width.
            return self._follower(method, args, kwargs)
        name, width = _parameterization.width_for(
            [f"{scope}/{op}" for op in _OP_NAMES[method]],
            default,
            self._parameterization,
            self._rule,
        )
        self._constructed_ops[name] = width
        if width == 0 or is_vanished(_inputs(args, kwargs)):
            return VANISHED
        if is_default:
            # Named here, so that layers after one that vanished keep the names of the wide model.
            argument = "scope" if "scope" in inspect.signature(function).parameters else "name"
            kwargs[argument] = scope.rpartition("/")[2]
        if key and (len(args) > 1 or _needs_keyword(function, key)):
            return function(*args, **kwargs | {key: width})
        rest = {name: value for name, value in kwargs.items() if name not in (key, "inputs")}
        return function(_inputs(args, kwargs), width, *args[2:], **rest)

    def _scope(self, function: Callable[..., Any], kwargs: dict[str, Any]) -> tuple[str, bool]:
        """Returns the name scope that a layer's ops will have, and whether it is a default one."""
        outer = tf.compat.v1.get_default_graph().get_name_scope()
        given = kwargs.get("scope") or kwargs.get("name")
        if isinstance(given, tf.compat.v1.VariableScope):
            given = given.name.rpartition("/")[2]
        if given and given.endswith("/"):
            raise MorphtoolsError(f"A scope must not end in a slash, found {given!r}.")
        own = given or _DEFAULT_SCOPES.get(getattr(function, "__name__", ""))
        if own is None:
            raise MorphtoolsError(f"The default scope of {function} is not known. Pass a scope.")
        scope = f"{outer}/{own}" if outer else own
        if given:
            return scope, False
        count = self._default_scopes[scope]
        self._default_scopes[scope] += 1
        return f"{scope}_{count}" if count else scope, True


def _inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs["inputs"]


def _needs_keyword(function: Callable[..., Any], key: str) -> bool:
    """Returns whether the width goes by this name. Otherwise it is the second argument."""
    signature = inspect.signature(function)
    try:
        signature.bind_partial("inputs", "width")
    except TypeError:
        return True
    return key in signature.parameters


def decorator_from_parameterization_file(
    filename: str, fallback_rule: FallbackRule | str = FallbackRule.pass_through, **kwargs: Any
) -> ConfigurableOps:
    """Returns `ConfigurableOps` for a file of alive counts or a structure file."""
    return ConfigurableOps(_layers.read_widths(filename), fallback_rule=fallback_rule, **kwargs)


def hijack_module_functions(configurable_ops: ConfigurableOps, module: Any) -> dict[str, Any]:
    """Points a module's layer functions at `configurable_ops`. Returns the old ones."""
    names = [name for name in (*DEFAULT_FUNCTION_DICT, *_MORE_FUNCTIONS) if hasattr(module, name)]
    originals = {name: getattr(module, name) for name in names}
    for name in names:
        setattr(module, name, getattr(configurable_ops, name))
    return originals


def recover_module_functions(originals: Mapping[str, Any], module: Any) -> None:
    """Undoes `hijack_module_functions` or `hijack_keras_module`."""
    for name, original in originals.items():
        setattr(module, name, original)
