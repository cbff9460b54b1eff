"""Tables of numbers, .npy files, and arrays or columns that have the names of inputs."""

import pathlib

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import morphtools as mt
from morphtools.readers import user_files
from tests import kit
from tests.cli.running import run

X, Y = [[1.5, -2, 3], [4, 0.25, 6], [7, 8, 1e-3]], [1, 0, 1]


def classifier(shape=(3,), loss="sparse_categorical_crossentropy"):
    stack = [layers.Flatten(), layers.Dense(8, "relu"), layers.Dense(2, "softmax")]
    model = keras.Sequential([keras.Input(shape), *stack])
    model.compile("sgd", loss)
    return model


def two_inputs(as_dict=False):
    library, size = kit.library, kit.library.Input((2,), name="size")
    kind = library.Input((), dtype="int32", name="kind")
    joined = kit.layers.Concatenate()([size, kit.layers.Embedding(4, 2)(kind)])
    output = kit.layers.Dense(1, name="price")(kit.layers.Dense(16, "relu")(joined))
    model = library.Model({"size": size, "kind": kind} if as_dict else [size, kind], output)
    model.compile("sgd", "mse")
    return model


class NumberFilesTest(parameterized.TestCase, tf.test.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())

    def read(self, model, name="a.csv", content=None, **options):
        if content is not None:
            (self.folder / name).write_text(content, "utf-8")
        parts, _ = user_files.read(self.folder / name, model, 1, **options)
        return keras.tree.map_structure(lambda each: each[:], parts)

    @parameterized.parameters(
        "1.5,-2,3,1\n4,.25,6,0\n7,8,1e-3,1",
        "1,1.5,-2,3\n0,4,.25,6\n1,7,8,1e-3",
        "\ufeffa,Label,b,c\r\n1.5,1,-2,3\r\n\r\n4,0,.25,6\r\n7,1,8,1e-3\r\n,,,\r\n",
        "a;b;c;sold\n1,5;-2;3;TRUE\n4;0,25;6;FALSE\n7;8;0,001;TRUE",
        ",0,1,2,3\n5,1.5,-2,3,1\n2,4,.25,6,0\n9,7,8,1e-3,1",
        "id\ta\tb\tc\ty\n1\t1.5\t-2\t3\t1\n2\t4\t.25\t6\t0\n3\t7\t8\t1e-3\t1",
        "1.5 -2  3 1\n 4 .25 6 0\n7 8 1e-3 1 ",
    )
    def test_a_table_as_it_is_saved(self, content):
        x, y = self.read(classifier(), content=content)
        self.assertAllClose(x, X)
        self.assertAllEqual(y, Y)

    def test_a_row_takes_the_shape_of_the_input(self):
        (x,) = self.read(classifier((2, 2, 1)), content="5,6,7,8\n1,2,3,4")
        self.assertAllEqual(x[..., 0], [[[5, 6], [7, 8]], [[1, 2], [3, 4]]])

    @parameterized.parameters(
        ("1,2,\n4,5,6\n7,8,9", "line 1, .* in column 3, found ''"),
        ("1,7,unknown\n4,5,6\n7,8,9", "line 1, .* found 'unknown'"),
        ("a,b,c\n1,2,3\n4,nan,6", "line 3, .* in column 'b'"),
        ("a;b;c\n1,234;2;3\n4;5;6", "line 2, .* found '1,234'"),
        ('a,b,c\n1.5,2,3\n"2,000.5",5,6', "line 3, .* found '2,000.5'"),
        ("1,2,3\n4,5\n7,8,9", "line 2, .* Expected 3 columns"),
        ("1,2.5,3,0\n0,5,6,1", "name the column of the labels `label`"),
        ("a,b,label\n1,2,1\n4,5,0", "has 2 columns, beside the labels"),
        ("a,b,c,y,label\n1,2,3,1,1", "several columns that are named as labels"),
        ("a,b,c\n", "no examples"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8,.25\n12,15,9.3", "line 5, .* sums of the rows above"),
    )
    def test_nothing_is_guessed(self, content, message):
        with self.assertRaisesRegex(mt.MorphtoolsError, message):
            self.read(classifier(), content=content)

    def test_a_flag_is_not_taken_for_the_label_of_a_regression(self):
        with self.assertRaisesRegex(mt.MorphtoolsError, "`label`"):
            self.read(classifier(loss="mse"), content="1,2.5,3,7.5\n0,5,6,9.5")

    @parameterized.product(name=kit.LIBRARIES, as_dict=(False, True))
    def test_inputs_are_found_by_their_names(self, name, as_dict):
        with kit.using(name):
            model = two_inputs(as_dict)
        size, kind, price = [[1, 2], [3, 4]], [3, 0], [9.5, 8]
        np.savez(self.folder / "a.npz", price=price, kind=kind, size=size)
        table = "note,size_1,price,Kind,size_0\nab,2,9.5,3,1\ncd,4,8,0,3"
        expected = {"size": size, "kind": kind} if as_dict else (size, kind)
        for x, y in (self.read(model, content=table), self.read(model, "a.npz")):
            self.assertAllClose(x, expected)
            self.assertAllClose(y, price)

    def test_inputs_that_are_missing_or_do_not_fit(self):
        np.save(self.folder / "a.npy", X)
        for name, content, message in (
            ("a.npy", None, "as the model's inputs are: size, kind"),
            ("a.csv", "size_0,size_1\n1,2", "It lacks kind"),
            ("a.csv", "size,kind\n1,2", "has 1 columns for it"),
            ("a.csv", "size_0,size_1,kind\n1,2,0.5", "line 2, .* takes whole numbers"),
        ):
            with self.assertRaisesRegex(mt.MorphtoolsError, message):
                self.read(two_inputs(), name, content, labelled=False)

    def test_npy(self):
        np.save(path := self.folder / "a.npy", np.asfortranarray(X, ">f8"))
        self.assertAllClose(self.read(classifier(), "a.npy"), (X,))
        path.write_bytes(path.read_bytes()[:-8])
        with self.assertRaisesRegex(mt.MorphtoolsError, "Cannot read the arrays"):
            self.read(classifier(), "a.npy")
        np.save(path, np.array([{}]))
        with self.assertRaisesRegex(mt.MorphtoolsError, "Cannot read the arrays"):
            self.read(classifier(), "a.npy")

    def test_the_command_prunes_as_python_does(self):
        (model := two_inputs()).save(path := self.folder / "m.keras")
        rng = np.random.default_rng(0)
        size, kind = rng.normal(size=(64, 2)), rng.integers(4, size=64)
        rows = np.column_stack([kind, size, size.sum(1)])
        np.savetxt(data := self.folder / "a.csv", rows, "%s", ",", header="kind,size_0,size_1,y")
        flags = "--budget", "0.5", "--data", data, "--out", self.folder / "small.keras"
        status, text = run("prune", path, *flags)
        self.assertEqual(status, 0, text)
        expected = mt.prune(model, 0.5, data=[size, kind], verbose=False).model
        self.assertAllClose(mt.load(flags[-1]).get_weights(), expected.get_weights())


if __name__ == "__main__":
    tf.test.main()
