"""Data is known by its content: that of a checkpoint, and examples that were fitted."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
from morphtools.data import contents, fingerprints, sources

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(70, 4)).astype("float32"), RNG.normal(size=(70, 2)).astype("float32")
LAST_CHANGED = np.concatenate([X[:-1], X[-1:] + 1])


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y, size=10, shuffles=False, jitter=0.0):
        super().__init__()
        self.x, self.y, self.size, self.jitter = x, y, size, jitter
        self.order = np.random.default_rng().permutation(len(x)) if shuffles else np.arange(len(x))

    def __len__(self):
        return len(self.x) // self.size

    def __getitem__(self, index):
        rows = self.order[index * self.size :][: self.size]
        x = self.x[rows] + self.jitter * np.random.default_rng().normal(size=(self.size, 4))
        return x if self.y is None else (x, self.y[rows])


def from_elsewhere(x, y):
    class Hidden(Batches):
        def __getitem__(self, index):
            return x[index::7], y[index::7]

    return Hidden(X, Y)


def generator(x, y):
    while True:
        yield from zip(np.split(x, 7), np.split(y, 7), strict=True)


def mapped(x, y):
    indices = tf.data.Dataset.range(70).shuffle(70).batch(10)
    return indices.map(lambda rows: (tf.gather(x, rows), tf.gather(y, rows)))


def from_generator(x, y):
    spec = tf.TensorSpec([10, 4]), tf.TensorSpec([10, 2])
    pairs = list(zip(np.split(x, 7), np.split(y, 7), strict=True))
    return tf.data.Dataset.from_generator(lambda: pairs, output_signature=spec)


KINDS = {
    "ordered": Batches,
    "shuffled": lambda x, y: Batches(x, y, shuffles=True),
    "shuffled, with a rest": lambda x, y: Batches(x, y, 16, shuffles=True),
    "augmented": lambda x, y: Batches(x, y, shuffles=True, jitter=0.1),
    "from elsewhere": from_elsewhere,
    "generator": generator,
    "mapped": mapped,
    "from_generator": from_generator,
}


def perceptron():
    keras.utils.set_random_seed(0)
    layers = [keras.Input((4,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(2)]
    (model := keras.Sequential(layers)).compile("adam", "mse", jit_compile=False)
    return model


def shrink(model, train, **options):
    return mt.shrink(model, train, 0.5, 1, learning_rate=0.01, verbose=False, **options)


def jittered(dataset):
    return dataset.map(lambda x: x + 0.01 * tf.random.normal(tf.shape(x)))


class CheckpointTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(*KINDS)
    def test_one_other_example_shows_and_another_order_does_not(self, kind):
        given = ((X, Y), (X.copy(), Y.copy()), (LAST_CHANGED, Y), (X, -Y))
        first, again, *others = (
            fingerprints.of_stream(sources.read(KINDS[kind](*each), "train")) for each in given
        )
        self.assertEqual(first, again)
        self.assertNotIn(first, others)

    def test_a_look_leaves_a_datasets_order_alone(self):
        seen, unseen = (tf.data.Dataset.range(70).shuffle(70, seed=1).batch(10) for _ in range(2))
        self.assertIsNotNone(fingerprints.of_stream(seen)[0])
        self.assertAllEqual(list(seen), list(unseen))

    def test_other_python_batches_do_not_get_the_old_result(self):
        model, folder = perceptron(), self.create_tempdir().full_path
        old = shrink(model, Batches(X, Y), checkpoint_dir=folder).model
        with self.assertRaisesRegex(mt.MorphtoolsError, "training data differ.*resume=True"):
            shrink(model, Batches(-X, Y), checkpoint_dir=folder)
        self.assertAllEqual(shrink(model, Batches(X, Y), checkpoint_dir=folder).model(X), old(X))

    def test_resume_needs_a_folder(self):
        with self.assertRaisesRegex(mt.MorphtoolsError, "needs the checkpoint_dir"):
            shrink(perceptron(), (X, Y), resume=True)


class FittedExamplesTest(parameterized.TestCase, tf.test.TestCase):
    def test_which_streams_repeat(self):
        plain = tf.data.Dataset.from_tensor_slices(X).shuffle(70).batch(10)
        by_python = plain.map(lambda x: tf.numpy_function(RNG.normal, [x], tf.float64))
        for source in (plain, plain.repeat(), Batches(X, None, shuffles=True)):
            self.assertTrue(contents.is_repeatable(sources.read(source, "train")))
        for source in (jittered(plain), by_python, Batches(X, None, jitter=0.1), generator(X, Y)):
            self.assertFalse(contents.is_repeatable(sources.read(source, "train")))

    def test_an_augmented_stream_has_no_validation(self):
        stream = jittered(tf.data.Dataset.from_tensor_slices(X).shuffle(70).batch(10))
        with self.assertWarnsRegex(UserWarning, "Pass validation_data"):
            self.assertEqual(shrink(perceptron(), stream).evaluated_on, "training")

    @parameterized.parameters((slice(40), "training"), (slice(50, None), "validation"))
    def test_both_verbs_say_what_they_evaluated_on(self, rows, name):
        evaluated = tf.data.Dataset.from_tensor_slices((X[rows], Y[rows])).batch(8)
        pruned = mt.prune(perceptron(), 0.5, data=X[:50], validation_data=evaluated, verbose=False)
        shrunk = shrink(perceptron(), (X[:50], Y[:50]), validation_data=evaluated)
        for result in (pruned, shrunk):
            self.assertEqual(result.evaluated_on, name)
            self.assertIn(f"{name.capitalize()} loss", result._repr_html_())


if __name__ == "__main__":
    tf.test.main()
