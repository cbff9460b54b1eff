"""What a file may do and ask for, with and without trust."""

import json
import pathlib
import sys
import zipfile
from unittest import mock

import h5py
import keras
import numpy as np
import tensorflow as tf
import tf_keras
from absl.testing import parameterized
from google.protobuf import text_format
from tensorflow.core.protobuf import saved_model_pb2

import morphtools as mt
from morphtools._util import size_limits
from morphtools.keras_compat import tf_keras_internals
from morphtools.surgery import record
from tests import formats, kit
from tests.cli.running import run
from tests.surgery import own_classes

CUT_CLASSES = pathlib.Path(__file__).parents[1] / "samples" / "cut_classes_v1.keras"
WORDS = np.array([["b"], ["a"], ["c"]], object)
X = np.ones((1, 4), "float32")


def dense(library=keras, *more):
    return library.Sequential([library.Input((4,)), *more, library.layers.Dense(2)])


def table_of(path):
    line = tf.lookup.TextFileIndex
    keys = tf.lookup.TextFileInitializer(
        path, tf.string, line.WHOLE_LINE, tf.int64, line.LINE_NUMBER
    )
    return tf.lookup.StaticHashTable(keys, -1)


class UntrustedCase(parameterized.TestCase, tf.test.TestCase):
    def setUp(self):
        super().setUp()
        self.root = pathlib.Path(self.create_tempdir())
        self.folder, self.mark = self.root / "models", self.root / "mark"
        self.folder.mkdir()
        self.saved, self.outside = self.folder / "saved", self.root / "words.txt"
        self.outside.write_text("a\nb\nc\n")

    def save_module(self, effect=lambda: None, **parts):
        def serve(x):
            effect()
            return x @ module.kernel

        module = tf.Module()
        module.kernel, module.parts = tf.Variable(tf.ones((4, 2))), parts
        module.serve = tf.function(serve, [tf.TensorSpec((None, 4))])
        tf.saved_model.save(module, self.saved, module.serve)
        self.mark.unlink(missing_ok=True)

    def edited(self, path, change):
        """Returns a copy of a .keras file, whose config `change` has edited in place."""
        target = self.folder / "edited.keras"
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w") as new:
            change(config := json.loads(old.read("config.json")))
            for name in old.namelist():
                new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
        return target

    def assert_needs_trust(self, path, cause):
        with self.assertRaisesRegex(mt.MorphtoolsError, f"{cause}.*--trust"):
            mt.load(path)
        self.assertFalse(self.mark.exists())


class SavedModelTest(UntrustedCase):
    def write_mark(self):
        tf.io.write_file(str(self.mark), "ran")

    @parameterized.parameters("saved_model.pb", "saved_model.pbtxt")
    def test_initializer_writes_only_when_trusted(self, name):
        class Resource(tf.saved_model.experimental.TrackableResource):
            _initialize = staticmethod(self.write_mark)

            def _create_resource(self):
                return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="resource")

        self.save_module(resource=Resource())
        if name.endswith("txt"):
            binary = self.saved / "saved_model.pb"
            proto = saved_model_pb2.SavedModel.FromString(binary.read_bytes())
            (self.saved / name).write_text(text_format.MessageToString(proto))
            binary.unlink()
        self.assertEqual(run("profile", self.saved)[0], 2)
        self.assert_needs_trust(self.saved, "WriteFile")
        self.assertEqual(run("profile", self.saved, "--trust")[0], 0)
        self.assertTrue(self.mark.exists())

    @parameterized.parameters("WriteFile", "PrintV2", "SaveV2", "ReadFile", "MatchingFiles")
    def test_op_in_a_branch_of_a_signature(self, op):
        effect = {
            "WriteFile": self.write_mark,
            "PrintV2": lambda: tf.print(1, output_stream=f"file://{self.mark}"),
            "SaveV2": lambda: tf.raw_ops.SaveV2(
                prefix=str(self.mark), tensor_names=["a"], shape_and_slices=[""], tensors=[1.0]
            ),
            "ReadFile": lambda: tf.io.read_file(f"{self.saved}/../../words.txt"),
            "MatchingFiles": lambda: tf.io.matching_files(f"{self.root}/*"),
        }[op]
        self.save_module(lambda: tf.cond(tf.timestamp() > 0, lambda: (effect(), 1)[1], lambda: 0))
        self.assert_needs_trust(self.saved, op)

    def test_traced_layer_of_tf_keras_does_not_write_when_pruned(self):
        class Writer(tf_keras.layers.Layer):
            def call(_, x):
                self.write_mark()
                return x + 0

        path = formats.write(
            dense(tf_keras, Writer(), tf_keras.layers.Dense(8)), "legacy", self.folder
        )
        self.mark.unlink(missing_ok=True)
        status, text = run("prune", path, "--budget", 0.5, "--save_structure", self.root / "s.json")
        self.assertEqual((status, "WriteFile" in text, self.mark.exists()), (2, True, False))

    def test_assets_tables_and_printing_need_no_trust(self):
        table, asset = table_of(str(self.outside)), tf.saved_model.Asset(self.outside)
        read = tf.function(lambda: tf.io.read_file(asset), [])
        find = tf.function(lambda: table.lookup(tf.constant(["b", "z"])), [])
        self.save_module(lambda: tf.print(read()), table=table, asset=asset, read=read, find=find)
        self.outside.unlink()
        parts = mt.load(self.saved).loaded.parts
        self.assertAllEqual(parts["find"](), [1, -1])
        self.assertEqual(parts["read"](), b"a\nb\nc\n")

    def test_cache_in_which_every_file_is_a_link(self):
        self.save_module(table=table_of(str(self.outside)))
        (blobs := self.root / "blobs").mkdir()
        for index, path in enumerate([each for each in self.saved.rglob("*") if each.is_file()]):
            path.symlink_to(path.rename(blobs / str(index)))
        self.assertAllEqual(mt.load(self.saved)(X), [[4, 4]])

    @parameterized.parameters("link", "name", "second call")
    def test_asset_cannot_lead_outside(self, way):
        asset = tf.saved_model.Asset(self.outside)
        read = tf.function(tf.io.read_file, [tf.TensorSpec((), tf.string)])
        paths = [asset, str(self.outside)] if way == "second call" else [asset]
        self.save_module(lambda: [read(tf.convert_to_tensor(each)) for each in paths], asset=asset)
        if way == "link":
            (self.saved / "assets/words.txt").unlink()
            (self.saved / "assets/words.txt").symlink_to(self.outside)
        elif way == "name":
            binary = self.saved / "saved_model.pb"
            proto = saved_model_pb2.SavedModel.FromString(binary.read_bytes())
            proto.meta_graphs[0].asset_file_def[0].filename = "../../../words.txt"
            binary.write_bytes(proto.SerializeToString())
        self.assert_needs_trust(self.saved, "ReadFile")

    @parameterized.parameters(None, "main_op", "signature", "local variable")
    def test_tf1_model_with_a_vocabulary(self, writer):
        v1 = tf.compat.v1
        with tf.Graph().as_default(), v1.Session() as session:
            words, table = v1.placeholder(tf.string, [None, 1]), table_of(str(self.outside))
            y = tf.cast(table.lookup(words), tf.float32) * tf.Variable(2.0)
            session.run(v1.global_variables_initializer())
            v1.train.Saver()  # Like the write below, it is there and never run.
            with tf.control_dependencies([tf.io.write_file(str(self.mark), "ran")]):
                after = tf.identity(y if writer == "signature" else 1.0)
            if writer == "local variable":
                v1.Variable(after, collections=[v1.GraphKeys.LOCAL_VARIABLES])
            start = tf.group(v1.tables_initializer(), *[after] * (writer == "main_op"))
            outputs = {"y": after if writer == "signature" else y}
            builder = v1.saved_model.Builder(str(self.saved))
            builder.add_meta_graph_and_variables(
                session,
                ["serve"],
                {"serving_default": v1.saved_model.predict_signature_def({"x": words}, outputs)},
                v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
                main_op=None if writer == "local variable" else start,
            )
            builder.save()
        self.outside.unlink()
        if writer:
            self.assert_needs_trust(self.saved, "WriteFile")
        else:
            self.assertAllEqual(mt.load(self.saved)(WORDS), [[2], [0], [4]])


class KerasFileTest(UntrustedCase):
    def lookup(self, library, path):
        words = library.Input((1,), dtype="string")
        return library.Model(words, library.layers.StringLookup(vocabulary=str(path))(words))

    @parameterized.parameters(case for case in formats.FORMATS if case != ("keras", "h5"))
    def test_vocabulary_that_comes_with_the_model(self, library, kind):
        is_embedded = library == "keras" or kind in ("legacy", "plain")
        path = self.outside if is_embedded else self.outside.rename(self.folder / "words.txt")
        with kit.using(library) as module:
            saved = formats.write(self.lookup(module, path), kind, self.folder)
        self.outside.write_text("other\n")
        self.assertAllEqual(mt.load(saved)(tf.constant(WORDS)), [[2], [1], [3]])

    @parameterized.parameters("keras", "h5")
    def test_vocabulary_elsewhere(self, kind):
        path = formats.write(self.lookup(tf_keras, self.outside), kind, self.folder)
        self.assert_needs_trust(path, "words.txt")
        self.assertAllEqual(mt.load(path, trust=True)(tf.constant(WORDS)), [[2], [1], [3]])

    @parameterized.parameters(
        ("TFOpLambda", {"function": "io.write_file"}, "tf.io.write_file"),
        ("TFOpLambda", {"function": "raw_ops.ReadFile"}, "tf.raw_ops.ReadFile"),
        ("TFOpLambda", {"function": "print"}, "tf.print"),
        ("TensorFlowOpLayer", {"node_def": {"op": "WriteFile"}}, "the op in"),
        ("InstanceMethod", {"attr_name": "tofile"}, "method tofile"),
        ("TFSMLayer", {"filepath": "other"}, "another model"),
    )
    def test_layer_that_reaches_outside(self, kind, settings, cause):
        def change(config):
            config["config"]["layers"][1].update(class_name=kind, config=settings)

        path = formats.write(dense(tf_keras), "keras", self.folder)
        self.assert_needs_trust(self.edited(path, change), cause)

    @parameterized.parameters(
        {"module": "this", "class_name": "SteSign", "registered_name": None},
        {"module": "this", "class_name": 1},
        {"module": "builtins", "config": "absent", "registered_name": "print"},
        {"module": "keras.src.utils.io_utils", "config": "os.getenv"},
        {"module": "keras.utils", "config": "to_categorical"},
    )
    def test_config_names_no_other_module_or_function(self, **entry):
        def change(config):
            settings = config["config"]["layers"][1]["config"]
            settings["activity_regularizer"] = {"class_name": "function", "config": {}} | entry

        path = formats.write(dense(tf_keras), "keras", self.folder)
        self.assert_needs_trust(self.edited(path, change), "from the module")
        self.assertNotIn("this", sys.modules)

    @parameterized.product(kind=["h5", "keras"], way=["link", "storage", "virtual"])
    def test_weights_in_another_file(self, kind, way):
        path = weights = formats.write(dense(tf_keras), kind, self.folder)
        if kind == "keras":
            with zipfile.ZipFile(path) as archive:
                archive.extractall(self.saved)
            weights = self.saved / "model.weights.h5"
        with h5py.File(weights, "r+") as file:
            if way == "link":
                file["more"] = h5py.ExternalLink(self.outside, "/")
            elif way == "storage":
                file.create_dataset("more", (6,), "u1", external=[(self.outside, 0, 6)])
            else:
                layout = h5py.VirtualLayout((6,), "u1")
                layout[:] = h5py.VirtualSource(self.outside, "x", (6,))
                file.create_virtual_dataset("more", layout)
        if kind == "keras":
            with zipfile.ZipFile(path, "w") as archive:
                for part in self.saved.iterdir():
                    archive.write(part, part.name)
            self.assert_needs_trust(self.saved, "another file")
        self.assert_needs_trust(path, "another file")


class SizeTest(UntrustedCase):
    @parameterized.product(
        place=["folder", "archive", "h5", "legacy"],
        case=[
            ("[" * 100_000, "limit of 300 levels"),
            ('{"\\\\":' * 301 + "1" + "}" * 301, "limit of 300 levels"),
            ("[]", "damaged"),
            ('{"config": 1}', "damaged"),
            ('{"config": {}}', "damaged"),
        ],
    )
    def test_damaged_config_is_bad_input(self, place, case):
        (config, cause), path = case, self.folder if place == "folder" else self.saved
        parts = {"config.json": config, "metadata.json": '{"keras_version": "3"}'}
        if place == "folder":
            for name, content in parts.items():
                (path / name).write_text(content)
        elif place == "archive":
            with zipfile.ZipFile(path, "w") as archive:
                for name, content in parts.items():
                    archive.writestr(name, content)
        elif place == "h5":
            with h5py.File(path, "w") as file:
                file.attrs["model_config"] = config
        else:
            self.save_module()
            nodes = [{"metadata": config, "identifier": "_tf_keras_layer"}]
            metadata = tf_keras_internals.SavedMetadata(nodes=nodes)
            (path / "keras_metadata.pb").write_bytes(metadata.SerializeToString())
        status, text = run("profile", path)
        self.assertEqual((status, cause in text), (2, True), text)

    def test_nested_models_and_brackets_in_names_are_within_the_limit(self):
        model = dense(keras, keras.layers.Identity(name='"' + "[" * 400))
        for _ in range(12):
            model = keras.Sequential([keras.Input((4,)), model])
        self.assertAllClose(mt.load(formats.write(model, "keras", self.folder))(X), model(X))

    def with_edit(self, address, **fields):
        def change(config):
            cut = json.loads(config["config"][record.KEY])
            cut["edits"][address].update(fields)
            config["config"][record.KEY] = json.dumps(cut)

        return self.edited(CUT_CLASSES, change)

    def with_call(self, *shapes):
        tensors = [{"__tensor_spec__": [shape, "float32"]} for shape in shapes]
        return self.with_edit("Encoder:0", call=[tensors, {}])

    @parameterized.parameters(
        ([[2_000_000, 5, 6]],), ([[1, 2_000_000, 16]],), ([[1, 2**20, 6]] * 3,), ([[9] * 10_000],)
    )
    def test_record_cannot_ask_for_large_tensors(self, shapes):
        with mock.patch.object(own_classes.Encoder, "call") as call:
            self.assert_needs_trust(self.with_call(*shapes), "limit of 16,777,216 values")
        call.assert_not_called()

    def test_record_cannot_ask_for_a_large_follower(self):
        gate, shape = {"kind": "Gate", "config": {}, "is_step": False}, [1, 5, 2**23]
        path = self.with_edit("Dense:0", follower=gate, outputs=[[shape, shape]])
        self.assert_needs_trust(path, "limit of 16,777,216 values")

    @parameterized.parameters(
        {"weights": {0: [[8, 6], [10**7, 6]]}},
        {"inputs": [[[1, 5, 8], [1, 5, 10**7]]]},
        {"outputs": [[[1, 5, 6], [1, 5, 6, 2]]]},
    )
    def test_record_cannot_make_a_shape_grow(self, **fields):
        with self.assertRaisesRegex(mt.MorphtoolsError, "limit of a new shape is the old one"):
            mt.load(self.with_edit("Dense:0", **fields))

    @parameterized.parameters((30, False), (29, True))
    def test_record_of_a_large_fixed_batch_or_of_a_trusted_file_loads(self, limit, trust):
        expected = json.loads(CUT_CLASSES.with_suffix(".json").read_text())["outputs"]
        with mock.patch.object(size_limits, "RECORD_VALUES", limit):
            model = mt.load(self.with_call([256, 5, 6]), trust=trust)
        self.assertAllClose(model(own_classes.X)[0, 0], expected, atol=1e-5)


del UntrustedCase

if __name__ == "__main__":
    tf.test.main()
