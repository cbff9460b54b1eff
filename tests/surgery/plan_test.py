import pathlib
import pickle
from unittest import mock

import keras
import pydantic
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
from morphtools.keras_compat import stock_attributes
from morphtools.selection.target import Target
from morphtools.surgery import surgery
from morphtools.surgery.plan import Plan
from tests import catalogue, kit
from tests.cli.running import python

NAMES = "residual", "shared_and_nested", "transformer_class", "grouped"
CHILD = """
import pathlib, pickle, sys
import keras
from morphtools.surgery import surgery
from tests import catalogue, kit

keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])  # Moves the automatic names on.
file, found = pathlib.Path(sys.argv[1]), {}
for name, (plan, weights) in pickle.loads(file.read_bytes()).items():
    (model := catalogue.build(name)).set_weights(weights)
    found[name] = surgery.apply(plan, model).model(kit.inputs_for(model)).numpy()
file.write_bytes(pickle.dumps(found))
"""


def cut(name):
    model = catalogue.build(name)
    return model, mt.Pruner(model, threshold=0).cut(Target(0.6)).surgery


class PlanTest(parameterized.TestCase, tf.test.TestCase):
    def test_gives_the_same_model_in_another_process(self):
        cuts, file = {name: cut(name) for name in NAMES}, pathlib.Path(self.create_tempfile())
        file.write_bytes(pickle.dumps({k: (s.plan, m.get_weights()) for k, (m, s) in cuts.items()}))
        done = python("-c", CHILD, str(file))
        self.assertEqual(done.returncode, 0, done.stderr)
        for name, outputs in pickle.loads(file.read_bytes()).items():
            model, made = cuts.pop(name)
            self.assertLess(made.model.count_params(), model.count_params())
            self.assertAllClose(outputs, made.model(kit.inputs_for(model)), atol=1e-5)
        self.assertEmpty(cuts)

    def test_cannot_be_changed_and_applying_it_leaves_it_as_it_is(self):
        model, made = cut("transformer_class")
        plan, text = made.plan, made.plan.model_dump_json()
        address, edit = next((key, each) for key, each in plan.edits.items() if each.weights)
        with self.assertRaises(pydantic.ValidationError):
            edit.is_dropped = True
        for mapping in (plan.edits, edit.weights, plan.indices[address][0]):
            with self.assertRaises(TypeError):
                mapping[0] = None
        self.assertEqual(surgery.apply(plan, model).plan, plan)
        self.assertEqual(plan.model_dump_json(), text)

    def test_holds_a_rank(self):
        model, made = cut("chain")
        edits = dict(made.plan.edits, **{"Conv2D:1": made.plan.edits["Conv2D:1"].changed(rank=3)})
        plan = Plan.model_validate_json(made.plan.changed(edits=edits).model_dump_json())
        self.assertEqual(surgery.apply(plan, model).model.get_layer("b").first.filters, 3)

    def test_of_another_model_is_refused(self):
        with self.assertRaisesRegex(mt.MorphtoolsError, "missing, or has other weights"):
            surgery.apply(cut("chain")[1].plan, catalogue.build("residual"))

    def test_an_attribute_that_keras_has_renamed_is_an_error_and_no_frozen_layer(self):
        x, attention = keras.Input((4, 8)), keras.layers.MultiHeadAttention(4, 2)
        model = keras.Model(x, keras.layers.Lambda(lambda y: 2 * y)(attention(x, x)))
        rules = [(("MultiHeadAttention",), lambda *_: {"_number_of_heads": 1})]
        with (
            mock.patch.object(stock_attributes, "_RULES", rules),
            self.assertRaisesRegex(mt.MorphtoolsError, "no attribute '_number_of_heads' in Keras"),
        ):
            mt.prune(model, 0.6)


if __name__ == "__main__":
    tf.test.main()
