"""Models with steps of their own, and models that are classes."""

import contextlib
import os
import pathlib
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import morphtools as mt
from tests import catalogue, devices, kit
from tests.shrinking import steps
from tests.shrinking.distributed_test import all_ops
from tests.shrinking.fit_test import X, Y, accuracy, trained
from tests.shrinking.shrink_test import shrink


def centred(library):
    class Centred(library.Model):
        def train_step(self, data):
            return super().train_step((data[0] - 5, data[1]))

        def test_step(self, data):
            return super().test_step((data[0] - 5, data[1]))

    return Centred


def mlp(inputs, outputs):
    return keras.Sequential(
        [keras.Input((inputs,)), layers.Dense(24, "relu"), layers.Dense(outputs)]
    )


class Vae(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(8, 8), mlp(4, 8)
        self.tracker = keras.metrics.Mean(name="elbo_loss")
        self(X[:1])

    def call(self, x):
        return self.decoder(self.encoder(x)[:, :4])

    def train_step(self, x):
        with tf.GradientTape() as tape:
            mean, log_variance = tf.split(self.encoder(x), 2, 1)
            drawn = mean + tf.exp(log_variance / 2) * tf.random.normal(tf.shape(mean))
            divergence = tf.reduce_mean(mean**2 + tf.exp(log_variance) - log_variance - 1)
            loss = tf.reduce_mean((self.decoder(drawn) - x) ** 2) + 0.01 * divergence
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(loss)
        return {"elbo_loss": self.tracker.result()}


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = mlp(3, 8), mlp(8, 1)
        self.seeds = keras.random.SeedGenerator(0)
        self(X[:1, :3])

    def call(self, noise):
        return self.generator(noise)

    def compile(self, rates):
        super().compile()
        self.for_generator, self.for_critic = map(keras.optimizers.Adam, rates)

    def train_step(self, real):
        noise = keras.random.normal((tf.shape(real)[0], 3), seed=self.seeds)
        with tf.GradientTape(persistent=True) as tape:
            fake = self.critic(self.generator(noise))
            d_loss = tf.reduce_mean(tf.nn.softplus(fake) + tf.nn.softplus(-self.critic(real)))
            g_loss = tf.reduce_mean(tf.nn.softplus(-fake))
        for loss, part, optimizer in (
            (d_loss, self.critic, self.for_critic),
            (g_loss, self.generator, self.for_generator),
        ):
            weights = part.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"d_loss": d_loss, "g_loss": g_loss}


def gan():
    keras.utils.set_random_seed(0)
    model = Gan()
    model.compile((0.01, 0.0))
    return model


class OwnStepTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(
        ("keras", tf.distribute.get_strategy), ("tf_keras", devices.mirrored_strategy)
    )
    def test_a_models_own_steps_train_teach_and_evaluate(self, name, make_strategy):
        with kit.using(name) as library, make_strategy().scope():
            model = trained(centred(library), library)
        data = X + 5, Y
        result = shrink(model, data, 0.5, 3, validation_data=data, distill=True)
        for found, measured in (
            (result.metrics_before, model),
            (result.metrics_after, result.model),
        ):
            self.assertAllClose(found, measured.evaluate(*data, verbose=0, return_dict=True))
        self.assertGreater(accuracy(result.model), 0.9)
        self.assertNoCommonElements(vars(result.model), ["call", "compute_loss", "set_weights"])

    def test_own_tape_with_no_labels_on_two_replicas(self):
        keras.utils.set_random_seed(0)
        with devices.mirrored_strategy().scope():
            model = Vae()
            model.compile(keras.optimizers.Adam(0.02))
        result = shrink(model, X, 0.6, 6)
        self.assertLessEqual(
            kit.count_flops(result.model, (8,)), 0.6 * kit.count_flops(model, (8,))
        )
        self.assertLess(np.mean((result.model(X) - X) ** 2), 0.8 * X.var())
        self.assertLess(result.history[-1]["elbo_loss"], result.history[0]["elbo_loss"])
        with self.assertRaisesRegex(mt.MorphtoolsError, "cannot teach"):
            shrink(model, X, 0.6, distill=True)

    def test_several_optimizers_keep_their_rates_and_state_and_resume(self):
        model, folder = gan(), self.create_tempdir().full_path
        result = shrink(model, X, 0.5, 2, shuffle=False)
        self.assertLessEqual(kit.count_flops(result.model, (3,)), kit.count_flops(model, (3,)) / 2)
        self.assertAllEqual(result.model.critic.weights[0], model.critic.weights[0])
        self.assertEqual(result.model.for_generator.iterations, 16)
        self.assertFalse(model.for_generator.built)
        self.assertContainsSubset(["d_loss", "g_loss"], result.history[0])

        with steps.stopped_after(9):
            shrink(gan(), X, 0.5, 2, shuffle=False, checkpoint_dir=folder)
        with steps.stopped_after(8):
            resumed = shrink(gan(), X, 0.5, 2, shuffle=False, checkpoint_dir=folder)
        self.assertAllClose(resumed.model.get_weights(), result.model.get_weights())
        with self.assertRaisesRegex(mt.MorphtoolsError, "optimizers of its own"):
            shrink(model, X, 0.5, learning_rate=0.1)

    def test_a_step_that_hides_gradients_from_saliency_gets_the_regularizer(self):
        model = gan()
        model.generator.layers[1].trainable = False
        with self.assertRaisesRegex(mt.MorphtoolsError, "which saliency needs"):
            shrink(model, X, 0.5, method="saliency")
        self.assertGreater(shrink(model, X, 0.5, 4).history[0]["penalty"], 0)

    def test_steps_that_cannot_train_a_copy_are_refused(self):
        class ByHand(keras.Model):
            def train_step(self, data):
                self.weights[0].assign(0.9 * self.weights[0])
                return {}

        class Reaching(keras.Model):
            def train_step(self, data):
                reaching.weights[0].assign(0.9 * reaching.weights[0])
                return super().train_step(data)

        class Sized(keras.Model):
            def train_step(self, data):
                tf.reshape(self.weights[0], (8, 32))
                return super().train_step(data)

        reaching = trained(Reaching)
        before = reaching.get_weights()
        for model, message in (
            (trained(ByHand), "no optimizer"),
            (reaching, "by another way than through `self`"),
            (trained(Sized), "relies on a width"),
        ):
            with self.assertRaisesRegex(mt.MorphtoolsError, message):
                shrink(model, (X, Y), 0.5)
        self.assertAllClose(reaching.get_weights(), before)


class ClassTest(parameterized.TestCase, tf.test.TestCase):
    def test_a_class_on_two_replicas_with_its_report(self):
        with devices.mirrored_strategy().scope():
            model = catalogue.build("subclassed")
            model.compile("sgd", "mse")
        x, folder = kit.inputs_for(model, 16), self.create_tempdir().full_path
        result = shrink(
            model, (x, model(x)), 0.6, 2, batch_size=8, method="saliency", log_dir=folder
        )
        self.assertIs(type(result.model), type(model))
        self.assertLessEqual(kit.count_flops(result.model), 0.6 * kit.count_flops(model))
        self.assertLess(result.output_shift, 1e-5)
        self.assertIn("report.html", os.listdir(folder))

    def test_the_callback_reports_on_a_class(self):
        model, folder = catalogue.build("subclassed"), self.create_tempdir().full_path
        model.compile("sgd", "mse", run_eagerly=True)
        x = kit.inputs_for(model)
        model.fit(x, model(x), callbacks=[mt.callback(mt.Regularizer(model), folder)], verbose=0)
        self.assertIn(
            "CPU latency, batch of", pathlib.Path(folder, "report.html").read_text("utf-8")
        )

    def test_a_class_and_an_own_step_trace_under_a_tpu_strategy(self):
        for is_own in (False, True):
            with devices.tracing_tpu_strategy().scope():
                model = catalogue.build("subclassed")
                model.compile("sgd", "mse")
            own = mock.patch.object(
                type(model), "train_step", lambda m, d: keras.Model.train_step(m, d)
            )
            with own if is_own else contextlib.nullcontext():
                loop, _, run = steps.before_the_cut(model, learning_rate=0.01)
                traced = loop.train_steps.get_concrete_function(run.batches, tf.constant(4))
            self.assertContainsSubset(["TPUReplicateMetadata", "While"], all_ops(traced.graph))


if __name__ == "__main__":
    tf.test.main()
