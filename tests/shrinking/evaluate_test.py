"""A result's metrics are those that its model's `evaluate` gives, on every model."""

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests import catalogue, kit
from tests.shrinking.shrink_test import shrink


class EvaluateTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters((name, name) for name in catalogue.MODELS)
    def test_metrics_after(self, name):
        model = catalogue.build(name)
        # Tracing would take most of the time, and other tests do it.
        model.compile("sgd", "mse", run_eagerly=True)
        x = kit.inputs_for(model, 3)
        y = tf.nest.map_structure(lambda each: np.ones(each.shape), kit.infer(model, x))
        options = {"batch_size": 2, "optimizer": "sgd", "distill": False}
        result = shrink(model, (x, y), 0.6, validation_data=(x, y), **options)
        expected = result.model.evaluate(x, y, 2, verbose=0, return_dict=True)
        self.assertAllClose(result.metrics_after, expected)
        self.assertLessEqual(result.cost_after, 0.6 * result.cost_before)


if __name__ == "__main__":
    tf.test.main()
