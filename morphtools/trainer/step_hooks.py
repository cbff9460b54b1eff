"""Reaches into a model's own `train_step`, where it computes its loss and applies its gradients.

A hook is an attribute of one model or optimizer, and only for as long as a step is traced or run.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Optimizer, Variable

Hook = contextlib.AbstractContextManager[None]
Gradients = list[Any]

_LOSS_ARGUMENTS = ("x", "y", "y_pred", "sample_weight")


@contextlib.contextmanager
def replaced(owner: Any, name: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Makes a method of one object call `stand_in`, with the real method as the first argument."""
    attributes, method = vars(owner), getattr(owner, name)
    earlier = {name: method} if name in attributes else {}

    @functools.wraps(method)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return stand_in(method, *args, **kwargs)

    del vars(hooked)["__wrapped__"]  # AutoGraph would follow it.
    attributes[name] = hooked
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(earlier)


def on_call(model: Model, note: Callable[[Any], None]) -> Hook:
    """Shows `note` the input of each call of the model, or None if the call takes more than one."""

    def call(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        others = [v for k, v in kwargs.items() if k not in ("training", "mask") and v is not None]
        note(args[0] if len(args) == 1 and not others else None)
        return method(*args, **kwargs)

    return replaced(model, "call", call)


def on_loss(model: Model, change: Callable[..., tf.Tensor]) -> Hook:
    """Makes `compute_loss` return `change(loss, x, y, y_pred, sample_weight)`."""

    def compute_loss(method: Callable[..., Any], *args: Any, **kwargs: Any) -> tf.Tensor:
        given = dict(zip(_LOSS_ARGUMENTS, args, strict=False)) | kwargs
        return change(method(*args, **kwargs), *map(given.get, _LOSS_ARGUMENTS))

    return replaced(model, "compute_loss", compute_loss)


@contextlib.contextmanager
def on_gradients(
    model: Model, change: Callable[[Optimizer, Gradients, Sequence[Variable]], Gradients | None]
) -> Iterator[None]:
    """Makes each optimizer apply `change(optimizer, gradients, weights)`, or with None nothing."""

    def hook(optimizer: Optimizer) -> Hook:
        def apply(method: Callable[..., Any], grads: Any, trainable_variables: Any = None) -> Any:
            weights = trainable_variables
            if weights is None:
                weights = libraries.of(model).optimized_weights(optimizer, model)
            changed = change(optimizer, list(grads), weights := list(weights))
            return None if changed is None else method(changed, weights)

        def apply_pairs(method: Callable[..., Any], grads_and_vars: Any, **kwargs: Any) -> Any:
            pairs = list(grads_and_vars)
            weights = [pair[1] for pair in pairs]
            changed = change(optimizer, [pair[0] for pair in pairs], weights)
            if changed is None:
                return None
            return method(list(zip(changed, weights, strict=True)), **kwargs)

        if libraries.is_tf_keras(model):
            return replaced(optimizer, "apply_gradients", apply_pairs)
        return replaced(optimizer, "apply", apply)

    with contextlib.ExitStack() as stack:
        for each in libraries.optimizers_of(model):
            stack.enter_context(hook(each))
        yield


def loss_factor(optimizer: Optimizer) -> Any:
    """Returns what the gradients that an optimizer is given have been multiplied by."""
    # tf_keras takes its loss scale out again before it applies them.
    return optimizer.scale_loss(tf.constant(1.0)) if hasattr(optimizer, "scale_loss") else 1.0
