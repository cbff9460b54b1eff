import warnings

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
from tests import catalogue, kit
from tests.frontend import graph_kinds

SILENT = "never reaches the loss"


def train(model, extra, wrap):
    x = tf.constant(kit.inputs_for(model))
    optimizer = kit.library_of(model).optimizers.SGD(1e-3)

    @wrap
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x, training=True) ** 2) + extra()
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    for _ in range(5):
        step()


LOOPS = [(library, wrap) for library in kit.LIBRARIES for wrap in (lambda f: f, tf.function)]


class WatchdogTest(parameterized.TestCase, tf.test.TestCase):
    def setUp(self):
        super().setUp()
        self.caught = self.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")

    def count(self):
        return sum(SILENT in str(each.message) for each in self.caught)

    @parameterized.parameters(LOOPS)
    def test_loop_that_leaves_out_the_models_losses(self, library, wrap):
        model = catalogue.build("residual", library=library)
        mt.Regularizer(model).attach(1e-6)
        train(model, lambda: 0, wrap)
        self.assertEqual(self.count(), 1)

    @parameterized.parameters(LOOPS)
    def test_loop_that_adds_them(self, library, wrap):
        model = catalogue.build("residual", library=library)
        mt.Regularizer(model).attach(1e-6)
        train(model, lambda: sum(model.losses), wrap)
        self.assertEqual(self.count(), 0)
        self.assertNotIn("_clear_losses", vars(model))

    @parameterized.parameters(*kit.LIBRARIES)
    def test_term_that_was_computed_once_before_fit(self, library):
        model = catalogue.build("residual", library=library)
        term = mt.Regularizer(model).term()
        model.compile("sgd", lambda y, logits: logits[:, 0] + 1e-6 * term)
        model.fit(kit.inputs_for(model), np.zeros(4), verbose=0)
        self.assertEqual(self.count(), 1)

    @parameterized.parameters(*kit.LIBRARIES)
    def test_silent_for_fit_for_input_gradients_and_after_detach(self, library):
        model = catalogue.build("residual", library=library)
        regularizer = mt.Regularizer(model)
        regularizer.attach(1e-6)

        @tf.function
        def saliency(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                logits = model(x)
            return tape.gradient(logits, x)

        saliency(tf.constant(kit.inputs_for(model)))
        regularizer.detach()
        train(model, lambda: 0, tf.function)
        regularizer.attach()
        model.compile("adam", "mse")
        model.fit(kit.inputs_for(model), np.zeros((4, 5)), verbose=0)
        self.assertEqual(self.count(), 0)

    @parameterized.parameters(True, False)
    def test_v1_graph(self, is_added):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            logits = graph_kinds.slim_net(tf.ones((1, *graph_kinds.SHAPE)))
            regularizer = mt.Regularizer(logits)
            regularizer.attach(1e-6)
            extra = tf.compat.v1.losses.get_regularization_loss() if is_added else 0
            tf.compat.v1.train.AdamOptimizer().minimize(tf.reduce_sum(logits) + extra)
            session.run(tf.compat.v1.global_variables_initializer())
            regularizer.structure()
        self.assertEqual(self.count(), not is_added)


if __name__ == "__main__":
    tf.test.main()
