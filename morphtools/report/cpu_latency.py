"""Times models on this machine's CPU."""

import concurrent.futures
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from morphtools.errors import cause_of
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.surgery import editor

_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 50, 2.0
_MOST_EXAMPLES = 32


class Latency(NamedTuple):
    """Each model's median seconds for one batch, or else why there are none."""

    seconds: Sequence[float] = ()
    batch_size: int = 0
    problem: str = ""


def cpu_latency(models: Sequence[Model], inputs: Nest) -> Latency:
    """Times inference on a batch, with the models taking turns."""
    # A new thread is outside any strategy's scope.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(_measure, models, inputs).result()
        except Exception as error:  # A report's missing figure must not cost a trained model.
            return Latency(problem=cause_of(error))


def _measure(models: Sequence[Model], inputs: Nest) -> Latency:
    declared = models[0].inputs if libraries.is_layer_graph(models[0]) else ()
    size = (declared[0].shape[0] if declared else None) or _MOST_EXAMPLES
    times: list[list[float]] = [[] for _ in models]
    with tf.device("CPU:0"):
        inputs = keras.tree.map_structure(lambda each: tf.identity(each[:size]), inputs)
        calls = [tf.function(_on_cpu(model), autograph=False) for model in models]
        for call in calls:
            call(inputs)
        deadline = time.perf_counter() + _SECONDS
        for done in range(_MOST_ROUNDS):
            if done >= _LEAST_ROUNDS and time.perf_counter() > deadline:
                break
            for call, taken in zip(calls, times, strict=True):
                start = time.perf_counter()
                call(inputs)
                taken.append(time.perf_counter() - start)
    return Latency(list(map(statistics.median, times)), keras.tree.flatten(inputs)[0].shape[0])


def _on_cpu(model: Model) -> Callable[[Nest], Nest]:
    """Returns a function that calls the model, or a copy of it if its weights are elsewhere."""
    variables = map(libraries.unwrapped, libraries.weights_of(model))
    if not all("CPU" in each.device and not hasattr(each, "values") for each in variables):
        model = editor.edited(model, {}, lambda weight, _: weight.numpy(), is_local=True).result
    return lambda inputs: model(inputs, training=False)
