"""Takes a model to the child, as a .keras file and the user's own code that this names."""

import contextlib
import dataclasses
import inspect
import sys
import types
import warnings
from typing import Any
from unittest import mock

import keras

from morphtools.errors import MorphtoolsError, first_line, sentence
from morphtools.io.load import load
from morphtools.keras_compat import libraries, sending
from morphtools.keras_compat.keras_internals import KERAS
from morphtools.keras_compat.protocols import Layer, Model
from morphtools.on_jax import attributes, wire
from morphtools.surgery.plan import addresses

_SETTINGS = ("floatx", "epsilon", "image_data_format", "dtype_policy")
_JAX = ("jax", "jaxlib", "flax", "optax")


@dataclasses.dataclass(frozen=True)
class Parcel:
    """All that builds a model again, under another backend.

    Attributes:
        code: The user's classes and functions by their names in the file, the attributes of
            layers with no config, and the calls of `morphtools.extend`, pickled.
        layers: By address, the name, the policy and whether it trains. A class that makes its
            sublayers itself gives them other names in another process.
    """

    path: str
    code: bytes
    layers: dict[str, tuple[str, str, bool]]
    trainable: list[bool]
    settings: dict[str, Any]

    @classmethod
    def of(cls, model: Model, path: str) -> "Parcel":
        """Writes the file. Raises an error that names whatever cannot be sent."""
        with attributes.as_configs(model) as held, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                with sending.noting_code() as code:
                    _save_without_optimizer(model, path)
            except MorphtoolsError:
                raise
            except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
                raise _unsaved(model, error) from error
        for thing in code.values():
            try:
                wire.dumps(thing)
            except Exception as error:  # Pickling runs the user's code.
                raise MorphtoolsError(
                    f"{getattr(thing, '__qualname__', thing)} cannot be sent to the process that "
                    f"analyses the model: {sentence(first_line(error))} Define it in a module "
                    "that can be imported, or keep it from referring to that object."
                ) from error
        layers = {
            address: (each.name, each.dtype_policy.name, each.trainable)
            for address, each in addresses(model).items()
            if libraries.is_layer(each)
        }
        settings = {name: getattr(keras.config, name)() for name in _SETTINGS}
        settings["dtype_policy"] = settings["dtype_policy"].name
        registered = getattr(sys.modules.get("morphtools.extend"), "CALLS", [])
        trainable = [each.trainable for each in model.weights]
        return cls(path, wire.dumps((code, held, registered)), layers, trainable, settings)

    def opened(self) -> Model:
        """Returns the model, in the child."""
        code, held, registered = wire.loads(self.code)
        for name, value in self.settings.items():
            getattr(keras.config, f"set_{name}")(value)
        for register, args, kwargs in registered:
            register(*args, **kwargs)
        for name, each in code.items():
            if attributes.is_without_config(each):
                code[name] = attributes.builder(each, held)
        with warnings.catch_warnings(), sending.finding_lambdas(code):
            warnings.simplefilter("ignore")
            model = load(self.path, custom_objects=code, trust=True)
        found = {key: each for key, each in addresses(model).items() if libraries.is_layer(each)}
        if found.keys() != self.layers.keys() or len(model.weights) != len(self.trainable):
            odd = sorted(found.keys() ^ self.layers.keys()) or ["weights"]
            raise MorphtoolsError(f"Its config builds it with other {odd[0].partition(':')[0]}.")
        for address, layer in found.items():
            vars(layer)["name"], policy, layer.trainable = self.layers[address]
            if layer.dtype_policy.name != policy:
                KERAS.COPYING.set_policy(layer, policy)
        for weight, is_trainable in zip(model.weights, self.trainable, strict=True):
            weight.trainable = is_trainable
        return model


def _save_without_optimizer(model: Any, path: str) -> None:
    """Its state may be twice as large as the weights, and the child takes no step."""
    config = model.get_compile_config() or {}
    config |= {k: v for k, v in (("optimizer", "sgd"), ("jit_compile", False)) if k in config}
    with mock.patch.dict(vars(model), optimizer=None, get_compile_config=lambda: config):
        keras.saving.save_model(model, path)


def _unsaved(model: Model, error: Exception) -> MorphtoolsError:
    culprit: Layer = model
    for layer in libraries.sublayers(model):  # The innermost comes last.
        try:
            keras.saving.serialize_keras_object(layer)
        except (AttributeError, NotImplementedError, TypeError, ValueError):
            culprit = layer
    return MorphtoolsError(
        f"{culprit.name!r} ({type(culprit).__name__}) cannot be sent to the process that analyses "
        f"the model, since Keras cannot save it: {sentence(first_line(error))} Give the class a "
        "get_config and a from_config."
    )


def calls_jax(model: Model) -> MorphtoolsError | None:
    """Returns the error for the first layer whose own code names JAX, if there is one."""
    for layer in libraries.sublayers(model):
        kinds = [e for e in type(layer).__mro__ if not e.__module__.startswith("keras")]
        parts = [each for kind in kinds for each in vars(kind).values()] + [*vars(layer).values()]
        is_wrapper = isinstance(layer, keras.layers.JaxLayer)
        if is_wrapper or any(map(_names_jax, parts)):
            return MorphtoolsError(
                f"Layer {layer.name!r} ({type(layer).__name__}) calls JAX directly, and the model "
                "is analysed on TensorFlow. Write that layer with keras.ops."
            )
    return None


def _names_jax(function: object) -> bool:
    if not isinstance(function, types.FunctionType):
        return callable(function) and _is_jax(function)
    if function.__module__.startswith("keras"):
        return False
    named = [function]
    with contextlib.suppress(ValueError):  # A cell is empty.
        found = inspect.getclosurevars(function)
        named += [*found.globals.values(), *found.nonlocals.values()]
    return any(map(_is_jax, named))


def _is_jax(thing: object) -> bool:
    name = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None)
    return str(name).partition(".")[0] in _JAX
