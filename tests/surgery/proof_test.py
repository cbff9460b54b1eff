from unittest import mock

import keras
from absl.testing import absltest, parameterized
from keras import layers

import morphtools as mt
from morphtools.frontend import keras_adapter
from morphtools.keras_compat import stock_attributes


def net(activation="relu"):
    body = [layers.Conv2D(16, 1, activation=activation), layers.GlobalAveragePooling2D()]
    return keras.Sequential([keras.Input((8, 8, 3)), *body, layers.Dense(2)])


class ProofTest(parameterized.TestCase):
    @parameterized.parameters(("relu", 1), (lambda x: 2 * x, 2))
    def test_only_the_users_code_needs_a_second_trace(self, activation, traces):
        with mock.patch.object(keras_adapter, "trace_at", wraps=keras_adapter.trace_at) as trace:
            mt.prune(net(activation), 1.0)
        self.assertEqual(trace.call_count, traces)

    def test_a_stock_layer_that_runs_at_other_shapes_than_planned_is_refused(self):
        update = stock_attributes.update

        def faulty(layer, twin, edit):
            update(layer, twin, edit)
            if isinstance(twin, layers.Conv2D):
                twin.strides = (2, 2)

        self.enter_context(mock.patch.object(stock_attributes, "update", faulty))
        with self.assertRaisesRegex(mt.MorphtoolsError, "conv2d[_0-9]*: held by"):
            mt.prune(net(), 0.5)


if __name__ == "__main__":
    absltest.main()
