"""A MorphNet program as it is usually run today: with v2 behaviour off, and with tf_keras."""

import os
import subprocess
import sys

from absl.testing import absltest

PROGRAM = """
import tensorflow.compat.v1 as tf
tf.disable_v2_behavior()
import tf_slim as slim
from morphtools.v1.network_regularizers import flop_regularizer as flops
from morphtools.v1.network_regularizers import resource_function
from morphtools.v1.network_regularizers.cost_calculator import CostCalculator
from morphtools.v1.probabilistic_gating import activation_gating
from morphtools.v1.tools import configurable_ops, structure_exporter

x = tf.placeholder(tf.float32, [None, 4, 4, 3])
x = slim.conv2d(x, 6, 1, normalizer_fn=slim.batch_norm, normalizer_params={"scale": True},
                activation_fn=activation_gating.gated_relu_activation(), scope="slim")
x = configurable_ops.ConfigurableConv2D(
    parameterization={"keras/Conv2D": 5}, filters=9, kernel_size=1, name="keras")(x)
x = tf.keras.layers.BatchNormalization()(x, training=True)
x = activation_gating.LogisticSigmoidGating()(x, True)
ends = [tf.keras.layers.Dense(2)(tf.keras.layers.Flatten()(x)).op]
regularizers = [
    flops.GammaFlopsRegularizer(ends, 0.1),
    flops.GroupLassoFlopsRegularizer(ends, 0.0),
    flops.LogisticSigmoidFlopsRegularizer(ends, mask_as_alive_vector=False),
]
exporters = [structure_exporter.StructureExporter(r.op_regularizer_manager) for r in regularizers]
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for regularizer, exporter in zip(regularizers, exporters):
        exporter.populate_tensor_values(session.run(exporter.tensors))
        cost, term = session.run([regularizer.get_cost(), regularizer.get_regularization_term()])
        print(cost, term > 0, exporter.get_alive_counts())

# Layers of one name, of which the second vanishes.
widths = {"c/Conv2D": 2, "c_1/Conv2D": 0, "c_2/Conv2D": 5}
options = {"parameterization": widths, "filters": 9, "kernel_size": 1, "name": "c"}
outputs = [configurable_ops.ConfigurableConv2D(**options)(x) for _ in widths]
print([0 if configurable_ops.is_vanished(y) else int(y.shape[-1]) for y in outputs])

# The same Keras layers on an image of open size.
image = tf.keras.Input((None, None, 3))
x = tf.keras.layers.BatchNormalization()(tf.keras.layers.Conv2D(4, 3)(image))
x = tf.keras.layers.Dense(2)(tf.keras.layers.GlobalAveragePooling2D()(x))
regularizer = flops.GammaFlopsRegularizer([x.op], 0.1)
costs = [regularizer.get_cost(), regularizer.get_regularization_term()]
manager = regularizer.op_regularizer_manager
costs.append(CostCalculator(manager, resource_function.flop_function).get_cost())
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    print(*session.run(costs, {image: session.run(tf.ones([2, 5, 7, 3]))}))
"""


class LegacyModeTest(absltest.TestCase):
    def test_slim_and_keras_layers_in_one_graph(self):
        environment = os.environ | {"TF_USE_LEGACY_KERAS": "1"}
        run = subprocess.run(
            [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True
        )
        self.assertEqual(run.returncode, 0, run.stderr)
        cost = 2.0 * 16 * (3 * 6 + 6 * 5 + 5 * 2)
        line = f"{cost} True {{'slim/Conv2D': 6, 'keras/ConfigurableConv2D': 5}}"
        fed = " ".join([str(2.0 * (15 * 9 * 3 * 4 + 4 * 2))] * 3)
        self.assertEqual(run.stdout.splitlines(), [line] * 3 + ["[2, 0, 5]", fed])


if __name__ == "__main__":
    absltest.main()
