import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import optimizers

from morphtools.graph import keras_adapter
from morphtools.pruning import compiling
from morphtools.pruning.surgery import Surgery
from morphtools.regularizers.analysis import Analysis
from tests import catalogue


def adamw(model):
    optimizer = optimizers.AdamW(optimizers.schedules.ExponentialDecay(0.01, 1, 0.5), 5.0)
    optimizer.exclude_from_weight_decay([model.layers[0].kernel], ["gamma"])
    return optimizer


class CarryOptimizerTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(
        ("adamw_with_a_schedule", adamw),
        ("momentum_and_averages", lambda _: optimizers.SGD(0.1, momentum=0.9, use_ema=True)),
        ("loss_scale", lambda _: optimizers.LossScaleOptimizer(optimizers.RMSprop(), 4.0)),
    )
    def test_step_after_an_exact_cut_is_the_step_without_it(self, make_optimizer):
        keras.utils.set_random_seed(0)
        body = [
            keras.layers.Dense(6, use_bias=False),
            keras.layers.BatchNormalization(),
            keras.layers.ReLU(),
            keras.layers.Dense(6),
        ]
        model = keras.Sequential([keras.Input((6,)), *body])
        # Behind a ReLU these channels get no gradient, and so stay dead.
        catalogue.kill(body[1], [1, 4])
        model.compile(make_optimizer(model), "mse", run_eagerly=True)
        x = catalogue.inputs_for(model, 8)
        model.fit(x, x, epochs=2, verbose=0)

        analysis = Analysis(keras_adapter.trace(model), "gamma", "flops")
        surgery = Surgery(analysis.graph, analysis.channels, analysis.scores() > 0)
        compiling.carry_optimizer(model, surgery)

        before = model(x)
        for each in (model, surgery.model):
            each.train_on_batch(x, x)
        self.assertEqual(surgery.model.layers[0].units, 4)
        self.assertGreater(np.abs(model(x) - before).max(), 1e-3)
        self.assertAllClose(surgery.model(x), model(x), atol=1e-5)


if __name__ == "__main__":
    tf.test.main()
