"""Each way to hand a cut class on gives the same outputs, or refuses and says what to do."""

import copy
import functools
import json
import pathlib
import pickle
import warnings
import zipfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import morphtools as mt
from morphtools.keras_compat import class_attributes
from morphtools.surgery.record import KEY
from tests import catalogue, kit
from tests.surgery import own_classes
from tests.surgery.own_classes import X


@keras.saving.register_keras_serializable("tests")
class Holder(keras.Model):
    """Has the configs of its layers in its own."""

    def __init__(self, first, last, **options):
        super().__init__(**options)
        self.first, self.last = (
            layers.deserialize(each) if isinstance(each, dict) else each for each in (first, last)
        )

    def call(self, x):
        return self.last(self.first(x))

    def get_config(self):
        parts = {name: layers.serialize(getattr(self, name)) for name in ("first", "last")}
        return {"name": self.name, **parts}


@functools.cache
def pruner(kind):
    keras.utils.set_random_seed(0)
    model = {
        "class": own_classes.encoder,
        "holder": lambda: Holder(layers.Dense(32, "relu"), layers.Dense(4)),
        "graph": lambda: keras.Sequential([keras.Input((5, 6)), own_classes.Attention()]),
    }[kind]()
    model(X)
    return mt.Pruner(model, verbose=False)


def cut(kind):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The cut moved")
        return pruner(kind).prune(0.6).model


def pickled(model):
    return pickle.loads(pickle.dumps(model))


class Case(parameterized.TestCase, tf.test.TestCase):
    def saved(self, model):
        model.save(path := pathlib.Path(self.create_tempdir(), "model.keras"))
        return path


class CopyTest(Case):
    @parameterized.product(kind=("class", "graph"), twin=(pickled, copy.deepcopy))
    def test_pickle_and_deepcopy(self, kind, twin):
        small = cut(kind)
        again = twin(twin(small))
        self.assertIs(type(again), type(small))
        self.assertAllClose(again(X), small(X))
        self.assertNoCommonElements(map(id, again.weights), map(id, small.weights))

    def test_a_class_of_tf_keras(self):
        model = catalogue.build("subclassed", library="tf_keras")
        small, x = mt.prune(model, 0.6, data=kit.inputs_for(model, 16)).model, kit.inputs_for(model)
        self.assertAllClose(copy.deepcopy(small)(x), small(x))

    @parameterized.parameters("class", "graph")
    def test_clone_model_names_the_way_out(self, kind):
        with self.assertRaisesRegex(mt.MorphtoolsError, "copy.deepcopy"):
            keras.models.clone_model(cut(kind))

    def test_a_model_built_around_a_cut_class_is_not_pickled_unreadably(self):
        outer = keras.Sequential([keras.Input((5, 6)), cut("class"), layers.Dense(2)])
        with self.assertRaisesRegex(mt.MorphtoolsError, "morphtools.load"):
            pickle.dumps(outer)
        self.assertAllClose(mt.load(self.saved(outer))(X), outer(X))

    @parameterized.parameters(("class", "int8"), ("holder", "int4"), ("graph", "float8"))
    def test_quantized_after_the_cut(self, kind, mode):
        (small := cut(kind)).quantize(mode)
        again = mt.load(self.saved(small))
        self.assertAllClose(again(X), small(X))
        self.assertEqual([w.dtype for w in again.weights], [w.dtype for w in small.weights])
        self.assertAllClose(pickled(again)(X), small(X))

    def test_lora_after_the_cut(self):
        small = cut("holder")
        before = small(X)
        small.first.enable_lora(2)
        small.first.lora_kernel_b.assign(np.ones(small.first.lora_kernel_b.shape))
        self.assertNotAllClose(small(X), before)
        self.assertAllClose(mt.load(self.saved(small))(X), small(X), atol=1e-5)


class RecordTest(Case):
    def changed(self, kind, change):
        path = self.saved(cut(kind))
        with zipfile.ZipFile(path) as old:
            parts = {name: old.read(name) for name in old.namelist()}
        config = json.loads(parts["config.json"])
        change(record := json.loads(config["config"][KEY]))
        config["config"][KEY] = json.dumps(record)
        with zipfile.ZipFile(path, "w") as new:
            for name, content in (parts | {"config.json": json.dumps(config)}).items():
                new.writestr(name, content)
        return path

    @parameterized.parameters(
        ("Dense:4", {"attributes": {"activation": None}}),
        ("Dense:4", {"attributes": {"units": 1}}),
        ("Dense:4", {"policy": "mixed_bfloat16"}),
        ("Dense:4", {"follower": {"kind": "Rescaling", "config": {"scale": 2}, "is_step": False}}),
        ("Attention:0", {"is_dropped": True}),
        ("Attention:0", {"attributes": {"depth": 1}}),
        ("Encoder:0", {"attributes": {"name": "other"}}),
    )
    def test_an_edit_changes_only_sizes(self, address, fields):
        path = self.changed("class", lambda record: record["edits"][address].update(fields))
        with self.assertRaisesRegex(mt.MorphtoolsError, "may change only sizes"):
            mt.load(path)

    @parameterized.parameters("restored", "removed")
    def test_the_way_back_changes_only_sizes(self, field):
        place = ["config", "first", "config", "activation"]
        entry = [place, "tanh"] if field == "restored" else place
        path = self.changed("holder", lambda record: record.setdefault(field, []).append(entry))
        with self.assertRaisesRegex(mt.MorphtoolsError, "activation from 'relu'"):
            mt.load(path)

    def test_sizes_need_no_registration_to_load(self):
        small = cut("class")
        with mock.patch.dict(class_attributes.FOLLOW, clear=True):
            self.assertAllClose(mt.load(self.saved(small))(X), small(X))


class MessageTest(Case):
    def test_a_sound_file_is_not_called_damaged(self):
        class Twice(layers.Layer):
            def __init__(self):
                super().__init__()

            def call(self, x):
                return 2 * x

        path = self.saved(keras.Sequential([keras.Input((3,)), Twice(), layers.Dense(2)]))
        with self.assertRaisesRegex(mt.MorphtoolsError, "class Twice .* __init__") as caught:
            mt.load(path, custom_objects={"Twice": Twice})
        self.assertNotIn(" damaged", str(caught.exception))

    def test_another_suffix_loads_where_links_need_a_privilege(self):
        model = keras.Sequential([keras.Input((5, 6)), layers.Dense(2)])
        model.save(path := pathlib.Path(self.create_tempdir(), "model.hdf5"))
        with mock.patch.object(pathlib.Path, "symlink_to", side_effect=OSError(1314, "Privilege")):
            self.assertAllClose(mt.load(path)(X), model(X))

    def test_a_scheme_that_tensorflow_lacks(self):
        with self.assertRaisesRegex(mt.MorphtoolsError, "scheme 'nowhere' not .* Copy it"):
            mt.load("nowhere://bucket/model.keras")


if __name__ == "__main__":
    tf.test.main()
