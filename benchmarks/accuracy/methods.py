"""The ways to a model within a budget. Each takes a net, a budget, a seed and its own options."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import keras

import morphtools as mt
from benchmarks.accuracy import setting
from configs import fashion_mnist


def _seed(net: str, budget: float, seed: int) -> setting.Outcome:
    return setting.outcome_of(setting.seed_model(net, seed))


def _narrower(net: str, budget: float, seed: int, learning_rate: float = 0.01) -> setting.Outcome:
    shape = fashion_mnist.NETS[net][1]
    model = setting.from_scratch(net, shape, budget, setting.TOTAL_EPOCHS, seed, learning_rate)
    return setting.outcome_of(model)


def _shrink(net: str, budget: float, seed: int, **options: Any) -> setting.Outcome:
    model = setting.seed_model(net, seed)
    keras.utils.set_random_seed(seed)
    options = {"batch_size": fashion_mnist.BATCH_SIZE, "verbose": False} | options
    result = mt.shrink(model, setting.data()[0], budget, setting.EPOCHS_AFTER_SEED, **options)
    return setting.outcome_of(result.model)


def _from(module: str) -> Callable[..., setting.Outcome]:
    return lambda *args, **kwargs: import_module(f"{__package__}.{module}").run(*args, **kwargs)


METHODS: dict[str, Callable[..., setting.Outcome]] = {
    "seed": _seed,
    "narrower": _narrower,
    "shrink": _shrink,
    "morphnet": _from("morphnet"),
    "torch_pruning": _from("torch_rival"),
}
