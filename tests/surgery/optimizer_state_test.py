import keras
import numpy as np
import tensorflow as tf
import tf_keras
from absl.testing import parameterized

import morphtools as mt
from tests import kit


def adamw(library, model):
    schedule = library.optimizers.schedules.ExponentialDecay(0.01, 1, 0.5)
    optimizer = library.optimizers.AdamW(schedule, 5.0)
    optimizer.exclude_from_weight_decay([model.layers[0].kernel], ["gamma"])
    return optimizer


def loss_scale(library, inner):
    if library is keras:
        return keras.optimizers.LossScaleOptimizer(inner, 4.0, dynamic_growth_steps=2)
    return tf_keras.mixed_precision.LossScaleOptimizer(inner, True, 4.0, 2)


BOTH = {
    "adam": lambda library, _: library.optimizers.Adam(0.01, amsgrad=True),
    "adamw_with_a_schedule": adamw,
    "momentum_and_averages": lambda library, _: library.optimizers.SGD(0.1, 0.9, use_ema=True),
    "rmsprop": lambda library, _: library.optimizers.RMSprop(0.01, momentum=0.5, centered=True),
    "nadam": lambda library, _: library.optimizers.Nadam(0.01),
    "loss_scale": lambda library, _: loss_scale(library, library.optimizers.RMSprop()),
}
LEGACY = {
    "adam": lambda library, _: library.optimizers.legacy.Adam(0.01),
    "nadam": lambda library, _: library.optimizers.legacy.Nadam(0.01),
    "sgd": lambda library, _: library.optimizers.legacy.SGD(0.1, decay=0.5),
    "loss_scale": lambda library, _: loss_scale(library, library.optimizers.legacy.SGD(0.1, 0.9)),
}
CASES = [(f"{each.__name__}_{k}", each, v) for each in (keras, tf_keras) for k, v in BOTH.items()]
CASES += [(f"legacy_{name}", tf_keras, make) for name, make in LEGACY.items()]
X = np.random.default_rng(0).normal(size=(8, 2, 6)).astype("float32")


def by_function(library, _):
    adam, momentum = keras.optimizers.Adam(0.01), keras.optimizers.SGD(0.1, 0.9)
    return keras.optimizers.MultiOptimizer(lambda w: adam if "kernel" in w.path else momentum)


if hasattr(keras.optimizers, "MultiOptimizer"):
    CASES.append(("several_by_a_function", keras, by_function))


def trained(library, make_optimizer):
    """Returns a model after three steps, in whose groups different channels are dead."""
    library.utils.set_random_seed(0)
    layers = library.layers
    norm = layers.BatchNormalization()
    body = [layers.Dense(6, use_bias=False), norm, layers.ReLU(), layers.Conv1D(6, 1, groups=2)]
    model = library.Sequential([library.Input((2, 6)), *body])
    # Behind a ReLU these channels get no gradient, and so stay dead.
    kit.kill(norm, [1, 5])
    model.compile(make_optimizer(library, model), "mse", run_eagerly=True)
    for _ in range(3):
        model.train_on_batch(X, X)
    return model


class CarryOptimizerTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(CASES)
    def test_step_after_an_exact_cut_is_the_step_without_it(self, library, make_optimizer):
        model = trained(library, make_optimizer)
        small = mt.prune(model).model
        self.assertEqual(small.layers[0].units, 4)
        self.assertEqual(int(small.optimizer.iterations.numpy()), 3)

        before = model(X)
        for each in (model, small):
            # At its end fit puts the moving averages in the weights' place.
            each.fit(X, X, epochs=2, shuffle=False, verbose=0)
        self.assertGreater(np.abs(model(X) - before).max(), 1e-3)
        self.assertAllClose(small(X), model(X), atol=1e-5)
        if hasattr(model.optimizer, "inner_optimizer"):
            name = "dynamic_scale" if library is keras else "loss_scale"
            scales = [float(np.asarray(getattr(m.optimizer, name))) for m in (model, small)]
            self.assertEqual(scales, [16, 16])

    @parameterized.parameters(keras, tf_keras)
    def test_factored_slots_are_cut_along_their_own_axes(self, library):
        layers = library.layers
        body = [layers.Dense(7), layers.BatchNormalization(), layers.Dense(3)]
        model = library.Sequential([library.Input((2, 6)), *body])
        model.compile(library.optimizers.Adafactor(), "mse")
        model.train_on_batch(X, X[..., :3])
        kit.kill(body[1], [1, 5])
        small = mt.prune(model).model
        pairs = list(zip(model.optimizer.variables, small.optimizer.variables, strict=True))
        for old, new in pairs:
            expected = old.numpy()
            for axis in np.flatnonzero(np.equal(old.shape, 7)):
                expected = np.delete(expected, [1, 5], axis)
            self.assertAllEqual(new.numpy(), expected)
        self.assertTrue(np.isfinite(small.train_on_batch(X, X[..., :3])))

    def test_factored_slots_of_a_grouped_convolution(self):
        small = mt.prune(trained(keras, lambda *_: keras.optimizers.Adafactor())).model
        self.assertEqual(int(small.optimizer.iterations.numpy()), 3)
        self.assertTrue(np.isfinite(small.train_on_batch(X, X)))

    @parameterized.parameters(keras, tf_keras)
    def test_layer_that_was_frozen_after_training(self, library):
        model = trained(library, BOTH["adam"])
        model.layers[0].trainable = False
        small = mt.prune(model).model
        self.assertAllEqual(small.optimizer.variables[-1].numpy().shape, [6])
        self.assertAllEqual(small.optimizer.variables[-1], model.optimizer.variables[-1])

    def test_moving_average_gets_the_folded_constant(self):
        layers = keras.layers
        body = [layers.Dense(4), layers.BatchNormalization(), layers.Dense(6)]
        model = keras.Sequential([keras.Input((2, 6)), *body])
        body[1].gamma.assign([0, 1, 1, 1])
        body[1].beta.assign([3, 0, 0, 0])
        model.compile(keras.optimizers.SGD(0.0, use_ema=True), "mse")
        model.train_on_batch(X, X)
        small = mt.prune(model).model
        small.optimizer.finalize_variable_values(small.trainable_weights)
        self.assertAllClose(small(X), model(X), atol=1e-5)

    def test_state_that_cannot_be_matched_is_announced(self):
        class BySize(keras.optimizers.SGD):
            def build(self, variables):
                super().build(variables)
                self.extras = [self.add_variable((each.shape[0], 11)) for each in variables]

        model = trained(keras, lambda *_: BySize())
        with self.assertWarnsRegex(UserWarning, "BySize cannot be matched"):
            self.assertEqual(int(mt.prune(model).model.optimizer.iterations.numpy()), 0)


if __name__ == "__main__":
    tf.test.main()
