"""Saliency and distillation, and the defaults on tasks that they were not tuned for."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import morphtools as mt
from morphtools.teaching.teacher import Teacher
from tests import devices, kit
from tests.shrinking import steps
from tests.shrinking.shrink_test import X, Y, perceptron, shrink

WAVE = np.sin(X[:, :1] * 2) + X[:, 1:2] * X[:, 2:3]


def trained(model, y, epochs=8):
    model.compile(keras.optimizers.Adam(0.02), model.loss, metrics=None)
    model.fit(X, y, batch_size=64, epochs=epochs, verbose=0)
    return model


def net(*heads, loss, width=32, activation=None):
    keras.utils.set_random_seed(0)
    x = features = keras.Input((6,))
    for name in "ab":
        x = kit.norm(layers.Dense(width, name=name)(x), name, momentum=0.8)
    outputs = [layers.Dense(size, activation)(x) for size in heads]
    model = keras.Model(features, outputs if len(heads) > 1 else outputs[0])
    model.compile("adam", loss)
    return model


class SaliencyTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(tf.distribute.get_strategy, devices.mirrored_strategy)
    def test_is_the_squared_slope_along_a_scaling_of_the_channel(self, make_strategy):
        strategy = make_strategy()
        with strategy.scope():
            # Frozen, so that the loss does not depend on how the replicas split a batch.
            norm = layers.BatchNormalization(trainable=False)
            body = [layers.Dense(3), norm, layers.Activation("tanh"), layers.Dense(2)]
            model = kit.randomize(keras.Sequential([keras.Input((6,)), *body]))
            model.compile("sgd", "mse")
        loop, _, _ = steps.before_the_cut(model, distill=False)
        batch = tf.data.Dataset.from_tensors((X[:8], X[:8, :2]))
        loop.train_step(next(iter(strategy.experimental_distribute_dataset(batch))))

        kernel, bias, gamma, beta, mean, variance, last, offset = map(float64, model.get_weights())
        hidden = (X[:8] @ kernel + bias - mean) / np.sqrt(variance + 1e-3) * gamma + beta

        def loss(scales):
            return np.mean((np.tanh(hidden * scales) @ last + offset - X[:8, :2]) ** 2)

        slopes = np.array([(loss(1 + step) - loss(1 - step)) / 2e-5 for step in 1e-5 * np.eye(3)])
        self.assertAllClose(30 * loop.variables()["saliency"][0].numpy(), slopes**2, rtol=1e-3)

    @parameterized.parameters("gamma", "group_lasso")
    def test_keeps_what_the_loss_needs_and_not_what_is_large(self, score):
        body = [layers.Dense(6, name="a"), layers.BatchNormalization(), layers.Dense(1)]
        model = keras.Sequential([keras.Input((6,)), *body])
        sizes = np.float32([9, 0.5, 9, 9, 0.5, 9])
        body[0].kernel.assign(np.diag(sizes))
        body[1].gamma.assign(sizes)
        body[2].kernel.assign(np.where(sizes < 1, 2, 1e-4)[:, None].astype("float32"))
        model.compile("sgd", "mse")
        options = {"score": score, "learning_rate": 1e-6, "distill": False}
        result = shrink(model, (X, X[:, 1] + X[:, 4]), 0.34, 2, **options)
        self.assertEqual(result.structure.kept["a"], (1, 4))


def float64(array):
    return np.asarray(array, float)


def kl(own, taught):
    own, taught = (float64(tf.nn.softmax(each / 2)) for each in (own, taught))
    return np.mean(np.sum(taught * np.log(taught / own), -1))


class DistillationTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(
        ("logits", None, keras.losses.SparseCategoricalCrossentropy(from_logits=True), Y, kl),
        (
            "probabilities",
            "softmax",
            "sparse_categorical_crossentropy",
            Y,
            lambda own, taught: kl(np.log(own), np.log(taught)),
        ),
        ("numbers", None, "mae", X[:, :3], lambda own, taught: np.mean((own - taught) ** 2)),
    )
    def test_distance_suits_the_output(self, activation, loss, y, distance):
        model = trained(net(3, loss=loss, activation=activation), y, 3)
        teacher = Teacher.of(model, [(X, y, None)], pause_when_student_wins=False)
        taught = model(X).numpy()
        students = [model(X * scale).numpy() for scale in (0.3, -1)]
        near, far = (teacher.mix(tf.constant(0.0), own, [taught]) for own in students)
        expected = distance(students[0], taught) / distance(students[1], taught)
        self.assertAllClose(near / far, expected, rtol=1e-2)

    @parameterized.parameters(*kit.LIBRARIES)
    def test_two_replicas_share_the_lesson_of_one(self, library):
        def lesson(strategy):
            with kit.using(library) as module, strategy.scope():
                model = module.Sequential([module.Input((6,)), module.layers.Dense(3)])
                model.set_weights([np.eye(6, 3) / 2, np.zeros(3)])
                model.compile("sgd", "mse")
            x = tf.constant(X)
            teacher = Teacher.of(model, [(x, x[:, :3], None)], pause_when_student_wins=False)
            parts = strategy.run(lambda: teacher.mix(tf.constant(0.0), x[:, :3], [x[:, :3] / 2]))
            return strategy.reduce("SUM", parts, axis=None)

        # It saves 3/4 of the loss, at a distance of 1/4 from knowing nothing, as this student is.
        weight = 3 * 0.75**2
        for strategy in (tf.distribute.get_strategy(), devices.mirrored_strategy()):
            self.assertAllClose(lesson(strategy), 0.75 * weight / (1 + weight), rtol=0.1)

    def test_student_stays_near_its_teacher(self):
        model = trained(net(3, loss=perceptron().loss), Y)
        # Smoothed labels pull a student away from a teacher that is sure of itself.
        model.compile(loss=keras.losses.CategoricalCrossentropy(True, label_smoothing=0.1))
        data = X, np.eye(3)[Y]
        alone, taught = (shrink(model, data, 0.5, 8, distill=each) for each in (False, True))
        self.assertLess(kl(taught.model(X), model(X)), kl(alone.model(X), model(X)) / 1.5)

    def test_untrained_model_does_not_teach(self):
        with self.assertRaisesRegex(mt.MorphtoolsError, "nothing to teach"):
            shrink(perceptron(), distill=True)

    def test_half_trained_model_does_not_hold_its_student_back(self):
        model = trained(net(1, loss="mse"), WAVE, 2)
        with steps.recorded_loops() as loops:
            result = shrink(model, (X, WAVE), 0.5, 40, validation_data=(X, WAVE))
        self.assertLess(loops[-1][0].variables()["teacher"][0], 0)
        self.assertLess(result.metrics_after["loss"], result.metrics_before["loss"] / 3)


class DefaultsTest(tf.test.TestCase):
    def test_a_class_and_a_number_in_large_units(self):
        losses = [perceptron().loss, lambda y, guess: keras.losses.mean_squared_error(y, guess)]
        y = [Y, 3 * WAVE]
        model = trained(net(3, 1, loss=losses, width=48), y, 30)
        result = shrink(model, (X, y), 0.25, 30)
        self.assertBetween(kit.count_flops(result.model) / kit.count_flops(model), 0.24, 0.25)
        classes, number = result.model(X)
        self.assertGreater(np.mean(np.argmax(classes, 1) == Y), 0.9)
        self.assertLess(np.mean((number - y[1]) ** 2), 0.06 * y[1].var())


if __name__ == "__main__":
    tf.test.main()
