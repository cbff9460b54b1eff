"""Runs a model's own training and test steps, through its distribution strategy."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools._util import devices
from morphtools._util.figures import Figure, of_running
from morphtools.data import datasets
from morphtools.data.client_batches import distributed
from morphtools.data.datasets import each_batch, size_of
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.trainer import own_step, step_hooks

# A metric with a value for each class has a list of them.
Logs = dict[str, Any]


class Extension:
    """Takes part in each training step. This one adds nothing."""

    def hooks(self) -> step_hooks.Hook:
        """Returns the context in which the step is traced or run."""
        return contextlib.nullcontext()

    def step(self, model: Model, batch: Nest) -> Nest:
        """Takes the model's step on one replica, and returns its logs."""
        return model.train_step(batch)

    def variables(self) -> dict[str, list[tf.Variable]]:
        """Returns what of its own a step changes."""
        return {}

    def constants(self) -> list[tf.Variable]:
        """Returns what else a step reads, which a stateless one has to be given."""
        return []

    def logs(self) -> Logs:
        """Returns what to add to an epoch's logs."""
        return {}


class Loop:
    """The steps of one model. Keras's own loop does not run on several workers.

    Args:
        model: A compiled model.
        element: One replica's batch of the data, to size the metrics by.

    Attributes:
        optimizers: Those that the step uses.
        updates_statistics: Whether the step runs the model in training mode.
    """

    updates_statistics = True

    def __init__(self, model: Model, element: Nest, extension: Extension | None = None) -> None:
        self.model, self.extension = model, extension or Extension()
        self._strategy, self._internals = devices.strategy_of(model), libraries.of(model)
        self._has_own_step, self.optimizers = False, [model.optimizer]
        self._last: Mapping[str, Any] = {}
        with self._strategy.scope():
            self._loss = self._internals.LIBRARY.metrics.Mean()
            self._build(element)
            # The objects of the metrics may have been another model's, and still hold its counts.
            self.reset()
        self.train_step = self._distributed(self._train, self.extension.hooks)
        self._test_step = self._distributed(self._test)
        self.forward_step = self._distributed(self._forward, self._without_updates)
        self._means = tf.function(self._read_means, autograph=False)
        # With the count in a tensor, one trace serves every number of steps.
        self.train_steps = (
            self._train_steps if model.run_eagerly else tf.function(self._train_steps)
        )

    def take_steps(self, batches: Iterator[Nest], count: int, one_by_one: bool = False) -> None:
        """Trains on `count` batches, in one call from the host unless `one_by_one`."""
        if one_by_one:
            for _ in range(count):
                self._last = self.train_step(next(batches))
        else:
            self._last = self.train_steps(batches, tf.constant(count))

    def variables(self) -> dict[str, list[tf.Variable]]:
        """Returns everything that a step changes."""
        of_optimizer = self._internals.optimizer_variables
        parts = {
            "model": [each for each in self.model.variables if hasattr(each, "assign")],
            "optimizer": [v for each in self.optimizers for v in of_optimizer(each)],
            "metrics": [v for each in (self._loss, *self.model.metrics) for v in each.variables],
        }
        parts |= self.extension.variables()
        return {name: list(map(libraries.unwrapped, part)) for name, part in parts.items()}

    def finish(self) -> None:
        """Puts in the moving averages of the weights, where an optimizer keeps them."""
        for optimizer in self.optimizers:
            if hasattr(optimizer, "finalize_variable_values"):
                weights = self._internals.optimized_weights(optimizer, self.model)
                optimizer.finalize_variable_values(weights)

    def average_replicas(self) -> None:
        """Gives all replicas the mean of the statistics that Keras 3 lets each keep alone."""
        if self._strategy.num_replicas_in_sync > 1 and self._statistics:
            for variable, mean in zip(self._statistics, self._means(), strict=True):
                variable.assign(mean)

    def logs(self) -> Logs:
        """Returns what `fit` would: the metrics, or what the last step gave in their place."""
        return self._logs(self._last)

    def reset(self) -> None:
        """Starts the means anew."""
        self._loss.reset_state()
        self.model.reset_metrics()

    def evaluate(self, dataset: tf.data.Dataset, callbacks: Any = None) -> Logs:
        """Returns what the model's `evaluate` would. `callbacks` is a `CallbackList`."""
        last: Mapping[str, Any] = {}
        self.reset()
        if callbacks:
            callbacks.on_test_begin()
        for index, batch in enumerate(distributed(self._strategy, dataset)):
            if callbacks:
                callbacks.on_test_batch_begin(index)
            last = self._test_step(batch)
            if callbacks:
                callbacks.on_test_batch_end(index, for_keras(self._logs(last)))
        logs = self._logs(last)
        if callbacks:
            callbacks.on_test_end(for_keras(logs))
        self.reset()
        return logs

    def figures(self, dataset: tf.data.Dataset) -> dict[str, Figure]:
        """Returns the same with intervals. One with a value for each class is averaged."""
        running: list[dict[str, float]] = []
        watcher = self._internals.LIBRARY.callbacks.Callback()
        watcher.on_test_batch_end = lambda _, logs: running.append(averaged(logs))
        found = averaged(self.evaluate(dataset, watcher))
        sizes = np.resize(list(map(size_of, each_batch(dataset))), len(running)).tolist()
        return {
            name: of_running([*(logs.get(name, np.nan) for logs in running[:-1]), value], sizes)
            for name, value in found.items()
        }

    def _build(self, element: Nest) -> None:
        """Makes the variables, which a distributed step cannot do while it is traced."""
        self._has_own_step = libraries.is_own(self.model, "train_step")
        if self._has_own_step:
            self.optimizers = own_step.rehearse(self.model, element).optimizers
        else:
            self._internals.build_training_state(self.model, datasets.unpacked(element))

    def _train(self, batch: Nest) -> Nest:
        logs = self.extension.step(self.model, batch)
        return logs if self._has_own_step else {}

    def _test(self, batch: Nest) -> Nest:
        logs = self.model.test_step(batch)
        return logs if libraries.is_own(self.model, "test_step") else {}

    def _forward(self, batch: Nest) -> None:
        if self._has_own_step:
            self.model.train_step(batch)
        else:
            self.model(datasets.unpacked(batch)[0], training=True)

    def _without_updates(self) -> step_hooks.Hook:
        return step_hooks.on_gradients(self.model, lambda *_: None)

    def _logs(self, last: Mapping[str, Any]) -> Logs:
        try:
            results = self.model.get_metrics_result()
        except ValueError:  # The metrics of `compile`, which a step of the user's has not used.
            results = {}
        return _plain(last if last and last.keys() != results.keys() else results)

    @functools.cached_property
    def _statistics(self) -> list[tf.Variable]:
        variables = map(libraries.unwrapped, self.model.non_trainable_weights)
        return [v for v in variables if isinstance(v, tf.Variable) and v.dtype.is_floating]

    def _read_means(self) -> list[tf.Tensor]:
        values = self._strategy.run(lambda: [each.read_value() for each in self._statistics])
        return [self._strategy.reduce("MEAN", each, axis=None) for each in values]

    def _distributed(
        self,
        step: Callable[[Nest], Nest],
        hooks: Callable[[], step_hooks.Hook] = contextlib.nullcontext,
    ) -> Callable[[Nest], Mapping[str, tf.Tensor]]:
        def replica_step(batch: Nest) -> dict[str, tf.Tensor]:
            logs = step(batch)
            flat = flat_logs(logs) if isinstance(logs, Mapping) else {}
            return {name: tf.cast(value, tf.float32) for name, value in flat.items()}

        def run_step(batch: Nest) -> dict[str, tf.Tensor]:
            with hooks():
                logs = self._strategy.run(replica_step, args=(batch,))
            return {k: self._strategy.reduce("MEAN", v, axis=None) for k, v in logs.items()}

        if self.model.run_eagerly:
            return run_step
        # A TPUStrategy compiles by itself, and XLA cannot span the replicas of any other.
        is_tpu = "TPU" in type(self._strategy).__name__
        jit_compile = (
            self.model.jit_compile and self._strategy.num_replicas_in_sync == 1 and not is_tpu
        )
        autograph = own_step.needs_autograph(self.model)
        return tf.function(
            run_step, autograph=autograph, jit_compile=bool(jit_compile), reduce_retracing=True
        )

    @tf.autograph.experimental.do_not_convert
    def _train_steps(self, batches: Iterator[Nest], count: tf.Tensor) -> Mapping[str, tf.Tensor]:
        def step(taken: tf.Tensor, logs: Any) -> list[Any]:
            return [taken + 1, self.train_step(next(batches))]

        # Only a first step shows what logs the loop has to carry.
        start: list[Any] = [tf.constant(0), {}]
        start = step(*start) if self._has_own_step else start
        return tf.while_loop(lambda taken, _: taken < count, step, start, parallel_iterations=1)[1]


def flat_logs(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Keras takes the entries of an inner dict for logs of their own."""
    flat: dict[str, Any] = {}
    for name, value in logs.items():
        flat |= flat_logs(value) if isinstance(value, Mapping) else {name: value}
    return flat


def _plain(logs: Mapping[str, Any]) -> Logs:
    names = sorted(logs, key=lambda name: name != "loss")
    return {name: np.asarray(logs[name], float).tolist() for name in names}


def averaged(logs: Mapping[str, Any]) -> dict[str, float]:
    """Returns one number for each figure: of one with a value for each class, the mean."""
    return {name: float(np.mean(value)) for name, value in logs.items()}


def for_keras(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy as callbacks take it, with arrays in place of lists."""
    return {k: np.array(value) if isinstance(value, list) else value for k, value in logs.items()}
