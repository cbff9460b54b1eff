import keras
import numpy as np
import scipy.special
import tensorflow as tf
import tf_keras
from absl.testing import parameterized

import morphtools as mt
from morphtools.outputs import distances, kinds
from morphtools.outputs.kinds import Kind

X = np.random.default_rng(0).normal(size=(200, 6)).astype("float32")


def net(library, units, activation=None):
    layers = library.layers.Dense(16, "relu"), library.layers.Dense(units, activation)
    return library.Sequential([library.Input((6,)), *layers])


def own_cross_entropy(y, logits):
    return tf.reduce_logsumexp(logits, -1) - tf.reduce_sum(y * logits, -1)


class KindTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.product(
        [
            {"units": 4, "loss": "SparseCategoricalCrossentropy", "kind": Kind.LOGITS},
            {"units": 4, "loss": "CategoricalCrossentropy", "kind": Kind.LOGITS},
            {"units": 4, "loss": own_cross_entropy, "kind": Kind.LOGITS},
            {"units": 4, "loss": "BinaryCrossentropy", "kind": Kind.BINARY_LOGITS},
            {"units": 1, "loss": "BinaryFocalCrossentropy", "kind": Kind.BINARY_LOGITS},
            {"units": 1, "loss": "SparseCategoricalCrossentropy", "kind": Kind.NUMBERS},
            {"units": 4, "loss": "mse", "kind": Kind.NUMBERS},
            {"units": 4, "loss": "hinge", "kind": Kind.NUMBERS},
            {"units": 4, "loss": "cosine_similarity", "kind": Kind.NUMBERS},
            {"units": 4, "loss": None, "kind": Kind.NUMBERS},
        ],
        library=(keras, tf_keras),
    )
    def test_the_loss_tells_logits(self, library, units, loss, kind):
        model = net(library, units)
        if isinstance(loss, str) and loss[0].isupper():
            loss = getattr(library.losses, loss)(from_logits=True)
        model.compile("sgd", loss)
        self.assertEqual(kinds.of(model, model(X)), [kind])

    def test_probabilities_are_told_by_their_values(self):
        x = keras.Input((6,))
        model = keras.Model(x, keras.layers.Average()([net(keras, 4, "softmax")(x) for _ in "ab"]))
        self.assertEqual(kinds.of(model, model(X)), [Kind.PROBABILITIES])
        result = mt.prune(model, 0.6, data=X, verbose=False)
        self.assertLess(scipy.special.rel_entr(model(X), result.model(X)).sum(1).mean(), 0.01)

    def test_a_dict_of_losses_goes_by_name(self):
        x = keras.Input((6,))
        model = keras.Model(x, [keras.layers.Dense(3, name=name)(x) for name in ("b", "a")])
        logits = keras.losses.CategoricalCrossentropy(from_logits=True)
        model.compile("sgd", {"a": logits, "b": "mse"})
        self.assertEqual(kinds.of(model, model(X)), [Kind.NUMBERS, Kind.LOGITS])


class DistanceTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(Kind)
    def test_random_gradients_have_the_curvature_of_the_loss(self, kind):
        old = np.tile(np.float32([[3, 0, -1]]), (20_000, 1))
        change = 0.05 * np.float32([1, -2, 1])
        if kind is Kind.PROBABILITIES:
            old, change = scipy.special.softmax(old, 1), change / 50
        gradients = distances.random_gradient(kind, tf.constant(old), tf.constant(1.0), [0, 0])
        loss = distances.loss(kind, old + change, old, tf.constant(1.0))
        self.assertAllClose(np.sum((gradients.numpy() @ change) ** 2) / 2, loss, rtol=0.08)

    def test_that_for_teaching_is_the_divergence_of_softened_classes(self):
        old, new = (scipy.special.softmax(each / 2, 1) for each in (X, -X))
        expected = scipy.special.rel_entr(old, new).sum(1).mean()
        self.assertAllClose(distances.for_teaching(Kind.LOGITS, -X, X), expected, rtol=1e-4)
        given = (scipy.special.softmax(each, 1) for each in (-X, X))
        self.assertAllClose(distances.for_teaching(Kind.PROBABILITIES, *given), expected, rtol=1e-4)


if __name__ == "__main__":
    tf.test.main()
