"""Training and evaluation steps of a compiled model, run through its distribution strategy."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from morphtools import tpu_util
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model
from morphtools.training.client_batches import distributed
from morphtools.training.cost_ramp import CostRamp
from morphtools.training.teacher import Teacher


class Loop:
    """The steps of one model.

    Args:
        model: A compiled model.
        batch: One batch of the data, to size the metrics by.
        ramp: Takes part in each training step until the cut. Its penalty is not in the logs.
        teacher: Adds to what is minimized, and not to the logs.
    """

    def __init__(
        self,
        model: Model,
        batch: Any,
        ramp: CostRamp | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        self.model = model
        self._ramp, self._teacher = ramp, teacher
        self._strategy, self._internals = model.distribute_strategy, libraries.of(model)
        with self._strategy.scope():
            self._loss = self._internals.LIBRARY.metrics.Mean()
            # A distributed step cannot make variables while it is traced.
            self._internals.build_training_state(model, batch)
        self._penalty_now: tf.Variable | tf.Tensor | None = None
        self.train_step = self._distributed(self._train)
        self._test_step = self._distributed(self._test)
        self.forward_step = self._distributed(self._forward)
        # With the count in a tensor, one trace serves every number of steps.
        self.train_steps = (
            self._train_steps if model.run_eagerly else tf.function(self._train_steps)
        )

    def penalty(self) -> float:
        """Returns the penalty as it was in the last step."""
        return 0.0 if self._penalty_now is None else float(self._penalty_now.numpy())

    def variables(self) -> dict[str, list[tf.Variable]]:
        """Returns everything that a step changes."""
        parts = {
            "model": [each for each in self.model.variables if hasattr(each, "assign")],
            "optimizer": self._internals.optimizer_variables(self.model.optimizer),
            "metrics": [v for each in (self._loss, *self.model.metrics) for v in each.variables],
        }
        parts |= self._ramp.variables() if self._ramp else {}
        parts |= {"teacher": [self._teacher.lead]} if self._teacher else {}
        return {name: list(map(libraries.unwrapped, part)) for name, part in parts.items()}

    def average_replicas(self) -> None:
        """Gives all replicas the mean of the statistics that Keras 3 lets each keep alone."""
        variables = map(libraries.unwrapped, self.model.non_trainable_weights)
        statistics = [
            each for each in variables if isinstance(each, tf.Variable) and each.dtype.is_floating
        ]
        if self._strategy.num_replicas_in_sync == 1 or not statistics:
            return

        def means() -> list[tf.Tensor]:
            values = self._strategy.run(lambda: [each.read_value() for each in statistics])
            return [self._strategy.reduce("MEAN", each, axis=None) for each in values]

        for variable, mean in zip(statistics, tf.function(means, autograph=False)(), strict=True):
            variable.assign(mean)

    def logs(self) -> dict[str, float]:
        """Returns the loss and the metrics, as means since the last reset."""
        results = {**self.model.get_metrics_result(), "loss": self._loss.result()}
        scalars = {name: value for name, value in results.items() if not tf.rank(value)}
        return {"loss": 0.0} | {name: float(value) for name, value in scalars.items()}

    def reset(self) -> None:
        """Starts the means anew."""
        self._loss.reset_state()
        self.model.reset_metrics()

    def evaluate(self, dataset: tf.data.Dataset) -> dict[str, float]:
        """Returns the loss and the metrics over a whole dataset."""
        self.reset()
        for batch in distributed(self._strategy, dataset):
            self._test_step(batch)
        logs = self.logs()
        self.reset()
        return logs

    def _distributed(self, step: Callable[[Any], None]) -> Callable[[Any], None]:
        def run_step(batch: Any) -> None:
            self._strategy.run(step, args=(batch,))

        if self.model.run_eagerly:
            return run_step
        # A TPUStrategy compiles by itself, and XLA cannot span the replicas of any other.
        is_tpu = "TPU" in type(self._strategy).__name__
        jit_compile = (
            self.model.jit_compile and self._strategy.num_replicas_in_sync == 1 and not is_tpu
        )
        return tf.function(
            run_step, autograph=False, jit_compile=bool(jit_compile), reduce_retracing=True
        )

    @tf.autograph.experimental.do_not_convert
    def _train_steps(self, batches: Iterator[Any], count: tf.Tensor) -> None:
        """Takes `count` steps in one call from the host."""

        def step(taken: tf.Tensor) -> list[tf.Tensor]:
            self.train_step(next(batches))
            return [taken + 1]

        tf.while_loop(lambda taken: taken < count, step, [tf.constant(0)], parallel_iterations=1)

    def _train(self, batch: Any) -> None:
        ramp, teacher = self._ramp, self._teacher
        saliency = ramp.saliency if ramp else None
        watched, values = (saliency.watched, saliency.values()) if saliency else ([], [])
        # This replica's values, keyed by the object that receives their sum.
        parts: dict[Any, tf.Tensor] = {}
        if teacher:
            taught, teachers_loss = teacher.answer(*keras.utils.unpack_x_y_sample_weight(batch))
        with tf.GradientTape() as tape:
            tape.watch(watched)  # A frozen weight's channels can be removed too.
            loss, predictions = self._measure(batch, training=True)
            if teacher:
                parts[teacher] = tf.cast(loss, tf.float32) - teachers_loss
                loss = teacher.mix(loss, predictions, taught)
            if ramp and ramp.strength:
                loss += tf.cast(self._own_part_of(ramp.strength.penalty()), loss.dtype)
        weights, optimizer = self.model.trainable_weights, self.model.optimizer
        gradients = self._internals.minimize(optimizer, loss, weights, tape, watched)
        if saliency:
            parts[saliency] = saliency.slopes(values, gradients)

        def finish(strategy: tf.distribute.Strategy, *all_parts: Any) -> None:
            for receiver, each in zip(parts, all_parts, strict=True):
                receiver.update(strategy.reduce("SUM", each, axis=None))
            if ramp:
                ramp.fader.step()

        if ramp or teacher:
            tf.distribute.get_replica_context().merge_call(finish, tuple(parts.values()))

    def _own_part_of(self, penalty: tf.Tensor) -> tf.Tensor:
        if not tf.executing_eagerly():
            # The host reads it from there, since nothing else comes out of the loop.
            penalty = tpu_util.write_to_variable(penalty)
        self._penalty_now = tpu_util.var_store.get(penalty, penalty)
        # Gradients are summed over replicas, and each replica computes the whole penalty.
        return tf.nn.scale_regularization_loss(penalty)

    def _test(self, batch: Any) -> None:
        self._measure(batch, training=False)

    def _forward(self, batch: Any) -> None:
        self.model(keras.utils.unpack_x_y_sample_weight(batch)[0], training=True)

    def _measure(self, batch: Any, training: bool) -> tuple[tf.Tensor, Any]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        predictions = self.model(x, training=training)
        loss = self._internals.compute_loss(
            self.model, x, y, predictions, sample_weight, training=training
        )
        self.model.compute_metrics(x, y, predictions, sample_weight)
        # Keras has divided the loss by the number of replicas.
        examples = tf.shape(keras.tree.flatten(x)[0])[0]
        self._loss.update_state(loss * self._strategy.num_replicas_in_sync, examples)
        return loss, predictions
