"""Builds a tf-slim or Keras model at the widths of a learned structure.

The layers are those of `tf.keras`: Keras 3, or tf_keras with TF_USE_LEGACY_KERAS=1.
"""

import collections
import enum
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf
import tf_slim as slim

from morphtools.errors import MorphtoolsError, suggestion
from morphtools.v1.tools import _layers
from morphtools.v1.tools.structure_exporter import get_remove_common_prefix_fn

Functions = Mapping[str, Callable[..., Any]]

VANISHED = 0.0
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


def is_vanished(maybe_tensor: Any) -> bool:
    """Returns whether this stands for the output of a layer that has no channels left."""
    return maybe_tensor is None or (isinstance(maybe_tensor, float) and maybe_tensor == VANISHED)


class FallbackRule(enum.Enum):
    """The width of an op that the structure does not name: the caller's, a KeyError, or 0."""

    pass_through = "pass_through"
    strict = "strict"
    zero = "zero"


def _to_rule(rule: FallbackRule | str) -> FallbackRule:
    """Accepts a rule or its name."""
    names = [each.value for each in FallbackRule]
    if not isinstance(rule, FallbackRule) and rule not in names:
        raise MorphtoolsError(f"Unknown fallback_rule {rule!r}. {suggestion(rule, names)}")
    return FallbackRule(rule)


def _width_for(
    names: list[str], default: int, parameterization: Mapping[str, int], rule: FallbackRule
) -> tuple[str, int]:
    """Returns the first of an op's possible names that has a width, with that width."""
    found = {name: parameterization[name] for name in names if name in parameterization}
    if len(set(found.values())) > 1:
        raise KeyError(f"One layer is given several widths: {found}. Keep one of these keys.")
    if found:
        return next(iter(found.items()))
    if rule is FallbackRule.strict:
        raise KeyError(f"No width for {names[0]!r}. {suggestion(names[0], parameterization)}")
    return names[0], 0 if rule is FallbackRule.zero else default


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

    Attributes:
        constructed_ops: The width that each layer was built with, by op name.
    """

    def __init__(
        self,
        parameterization: Mapping[str, int] | None = None,
        function_dict: Functions | None = None,
        fallback_rule: FallbackRule | str = FallbackRule.pass_through,
    ) -> None:
        self.parameterization = parameterization or {}
        self._functions = {**_MORE_FUNCTIONS, **(function_dict or DEFAULT_FUNCTION_DICT)}
        self._rule = _to_rule(fallback_rule)
        self.constructed_ops: collections.OrderedDict[str, int] = collections.OrderedDict()
        self._default_scopes: collections.Counter[str] = collections.Counter()

    def check_all_used(self) -> None:
        """Raises, with the nearest name, if a width was for an op that has not been built."""
        for name in self.parameterization:
            if name not in self.constructed_ops:
                raise MorphtoolsError(
                    f"The structure names {name!r}, but the model built no such op. "
                    f"{suggestion(name, self.constructed_ops)}"
                )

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
        names = [f"{scope}/{op}" for op in _OP_NAMES[method]]
        name, width = _width_for(names, default, self.parameterization, self._rule)
        self.constructed_ops[name] = width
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


def hijack_module_functions(configurable_ops: ConfigurableOps, module: object) -> dict[str, Any]:
    """Points a module's layer functions at `configurable_ops`. Returns the old ones."""
    names = (*DEFAULT_FUNCTION_DICT, *_MORE_FUNCTIONS)
    originals = {name: getattr(module, name) for name in names if hasattr(module, name)}
    for name in originals:
        setattr(module, name, getattr(configurable_ops, name))
    return originals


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
            name, width = _width_for(names, default, parameterization or {}, rule)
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


# Each class, and the arguments that a builder may give it by position.
_CONV_ARGUMENTS = ("filters", "kernel_size", "strides", "padding")
_CONFIGURABLE = {
    "Conv2D": (ConfigurableConv2D, _CONV_ARGUMENTS),
    "SeparableConv2D": (ConfigurableSeparableConv2D, _CONV_ARGUMENTS),
    "Dense": (ConfigurableDense, ("units", "activation", "use_bias")),
}
_WRAPPED = ("Activation", "Add", "BatchNormalization", "Concatenate", "Multiply", "UpSampling2D")


def hijack_keras_module(
    parameterization_or_file: _layers.Widths,
    module: object,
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
        "is_strict": _to_rule(fallback_rule) is FallbackRule.strict,
    }

    def configured(name: str, /, *args: Any, **kwargs: Any) -> Any:
        kind, positional = _CONFIGURABLE[name]
        if len(args) > len(positional):
            raise MorphtoolsError(f"Give {name} its arguments after {positional[-1]} by keyword.")
        return kind(**settings, **dict(zip(positional, args, strict=False)), **kwargs)

    names = (*_CONFIGURABLE, *_WRAPPED)
    originals = {name: getattr(module, name) for name in names if hasattr(module, name)}
    for name, original in originals.items():
        if name in _CONFIGURABLE:
            setattr(module, name, functools.partial(configured, name))
        else:
            setattr(module, name, functools.partial(PassThroughKerasLayerWrapper, original))
    return constructed_ops, originals


def recover_module_functions(originals: Mapping[str, Any], module: object) -> None:
    """Undoes `hijack_module_functions` or `hijack_keras_module`."""
    for name, original in originals.items():
        setattr(module, name, original)
