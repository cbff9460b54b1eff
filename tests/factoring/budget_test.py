"""Ranks and channels under one budget."""

import functools
import pathlib

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import morphtools as mt
from tests import devices, fake_runtime, kit  # noqa: F401
from tests.blobs import error, noise, prune
from tests.factoring.low_rank import plant

X, FRESH = noise(400, 32), noise(500, 32, seed=3)
SAMPLES = pathlib.Path(__file__).parents[1] / "samples"


def thin(width=64, **options):
    """Its second layer has a rank of 4, and all of its units matter."""
    keras.utils.set_random_seed(0)
    hidden = [
        layers.Dense(width, "relu", name="first"),
        layers.Dense(width, "relu", name="thin", **options),
    ]
    model = keras.Sequential([keras.Input((32,)), *hidden, layers.Dense(24, name="last")])
    plant(model.get_layer("thin").kernel, [0], 4)
    return model


@functools.cache
def conv_net():
    """A third of the channels of its second layer are unused, and that has a low rank by axes."""
    keras.utils.set_random_seed(0)
    x = kit.conv(given := keras.Input((8, 8, 3)), 16, "first")
    model = kit.randomize(
        keras.Model(given, layers.Conv2D(16, 1, name="last")(kit.conv(x, 48, "both")))
    )
    plant(model.get_layer("both").kernel, [0, 2], 10)
    kit.zero(model.get_layer("last").kernel, np.arange(16), axis=2)
    return model


class Tied(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.table, self.mix = (
            layers.ReversibleEmbedding(200, 32, name="table"),
            layers.Dense(32, "tanh"),
        )

    def call(self, ids):
        return self.table(self.mix(self.table(ids)), reverse=True)


class BudgetTest(parameterized.TestCase, tf.test.TestCase):
    def test_one_layer_loses_both_channels_and_rank(self):
        model, x, fresh = conv_net(), noise(200, 8, 8, 3), noise(50, 8, 8, 3, seed=1)
        pruner = mt.Pruner(model, data=x, verbose=False)
        result, plain = pruner.prune(0.31), pruner.prune(0.31, factor=False)
        self.assertEqual(
            (result.structure.ranks, result.structure.forms), ({"both": 10}, {"both": "axes"})
        )
        self.assertBetween(result.structure["both"], 32, 40)
        self.assertEqual(result.cost_after, kit.count_flops(result.model))
        self.assertBetween(result.cost_after, 0.98 * result.budget, result.budget)
        self.assertLess(error(model(fresh), result.model(fresh)), 0.01)
        self.assertGreater(error(model(fresh), plain.model(fresh)), 0.05)
        self.assertEqual(type(plain.model.get_layer("both")), layers.Conv2D)
        self.assertIn("both to rank 10", str(result))
        inner = keras.Model(result.model.input, result.model.get_layer("both").output)
        self.assertEqual(inner(fresh).shape[-1], result.structure["both"])

    def test_directions_that_the_data_and_the_outputs_use_are_those_kept(self):
        """The kernel has its full rank, and its largest directions are the useless ones."""
        spread = np.where(np.arange(32) < 4, 1, 0.01).astype("f4")
        model = keras.Sequential([keras.Input((32,)), layers.Dense(32, name="only")])
        model.layers[0].kernel.assign(noise(32, 32) / np.sqrt(spread)[:, None] / 3)
        result = prune(model, 0.25, data=X * spread)
        self.assertEqual(result.structure.ranks, {"only": 4})
        left, sizes, right = np.linalg.svd(model.layers[0].kernel.numpy())
        plain = FRESH * spread @ (left[:, :4] * sizes[:4]) @ right[:4]
        wanted = model(FRESH * spread)
        ours, theirs = (np.mean((y - wanted) ** 2) for y in (result.model(FRESH * spread), plain))
        self.assertLess(ours, theirs / 5)

    @parameterized.parameters(
        {"budget": 0.55, "cost": "params"},
        {"budget": {"flops": 0.6, "params": 0.55}},
        {"budget": 0.55, "cost": "bit_ops"},
        {"budget": 0.7, "cost": "latency"},
        {"budget": 0.6, "round_to": 8},
        {"budget": 0.7, "min_width": 6},
    )
    def test_each_cost_and_rule_holds(self, budget, **options):
        result = prune(model := thin(), budget, data=X, **options)
        self.assertIn("thin", result.structure.ranks)
        for rank in result.structure.ranks.values():
            self.assertEqual(rank % options.get("round_to", 1), 0)
            self.assertGreaterEqual(rank, options.get("min_width", 1))
        for name, spending in result.costs.items():
            self.assertAllClose(spending.after, mt.prune(result.model, 1, name).cost_before)
            self.assertLessEqual(spending.after, spending.budget)
        self.assertLess(error(model(FRESH), result.model(FRESH)), 0.1)

    def test_a_pair_that_would_cost_more_is_not_made(self):
        """On a TPU, a product of any width up to 128 takes a whole tile."""
        result = prune(thin(256), 0.9, "tpu_cycles", data=X, inference_batch=8192)
        self.assertEmpty(result.structure.ranks)

    @parameterized.parameters((0, True), (1e4, False))
    def test_time(self, for_each_layer, is_split):
        def runtime(model):
            return 1e-7 * (
                kit.count_flops(model) + for_each_layer * len(list(kit.all_layers(model)))
            )

        result = prune(model := thin(), 0.85, "time", data=X, runtime=runtime)
        self.assertEqual("thin" in result.structure.ranks, is_split)
        self.assertAllClose(result.timing.after, runtime(result.model))
        self.assertLessEqual(runtime(result.model), 0.85 * runtime(model))

    def test_pairs_are_timed_in_the_steps_of_the_runtime(self):
        fake_runtime.Fake(self, step=16)
        result = prune(model := thin(), 0.75, "time", data=X, runtime="fake")
        self.assertIn("thin", result.structure.ranks)
        self.assertLessEqual(fake_runtime.seconds(result.model), 0.75 * fake_runtime.seconds(model))

    def test_where_channels_lose_nothing_no_layer_is_split(self):
        kit.zero((model := thin()).get_layer("thin").kernel, np.arange(40), axis=0)
        self.assertEmpty(prune(model, 0.6, data=X).structure.ranks)

    @parameterized.named_parameters(
        ("kept", {}, {"keep": ["thin"]}),
        ("constrained", {"kernel_constraint": keras.constraints.MaxNorm(9)}, {}),
        ("ranked_by_weights", {}, {"score": "group_lasso"}),
    )
    def test_stays_whole(self, of_layer, options):
        result = prune(thin(**of_layer), 0.6, data=X, **options)
        self.assertIs(type(result.model.get_layer("thin")), layers.Dense)

    @parameterized.parameters("call", "method")
    def test_a_kernel_that_other_code_reads_stays_whole(self, where):
        class Reader(keras.Model):
            def __init__(self):
                super().__init__()
                self.first, self.thin, self.last = thin().layers

            def call(self, x):
                return self.last(self.thin(self.first(x)))

        class InCall(Reader):
            def call(self, x):
                return super().call(x) + keras.ops.sum(self.layers[1].trainable_variables[0])

        class InMethod(Reader):
            def size(self):
                return keras.ops.sum(self.thin.kernel)

        for kind in (Reader, InCall if where == "call" else InMethod):
            (model := kind())(X)
            self.assertEqual("thin" in prune(model, 0.6, data=X).structure.ranks, kind is Reader)

    def test_a_table_is_weighted_by_how_often_each_row_is_used(self):
        model = keras.Sequential(
            [keras.Input((6,), dtype="int32"), layers.Embedding(500, 32, name="table")]
        )
        rows = np.vstack([noise(50, 4) @ noise(4, 32, seed=1) / 2, noise(450, 32)])
        model.layers[0].embeddings.assign(rows)
        ids = np.random.default_rng(0).integers(50, size=(400, 6))
        with self.assertRaisesRegex(mt.MorphtoolsError, "nothing to regularize or prune"):
            prune(model, 0.14, "params", data=ids, factor=False)
        result = prune(model, 0.14, "params", data=ids)
        self.assertEqual(result.structure.ranks, {"table": 4})
        self.assertLess(error(model(ids), result.model(ids)), 0.01)

    def test_a_tied_head_keeps_one_table(self):
        keras.utils.set_random_seed(0)
        (model := Tied())(ids := np.random.default_rng(0).integers(200, size=(300, 6)))
        plant(model.table.embeddings, [1], 6)
        result = prune(model, 0.4, data=ids)
        self.assertEqual(result.structure.forms["table"], "tied")
        self.assertLen([w for w in result.model.weights if 200 in w.shape], 1)
        self.assertLess(error(model(ids), result.model(ids)), 1e-3)
        result.model.save(path := str(pathlib.Path(self.create_tempdir(), "tied.keras")))
        loaded = mt.load(path, custom_objects={"Tied": Tied})
        self.assertAllClose(loaded(ids), result.model(ids))
        (again := prune(loaded, 0.8, data=ids).model).save(path)
        self.assertAllClose(mt.load(path, custom_objects={"Tied": Tied})(ids), again(ids))

    def test_a_tied_table_keeps_what_only_its_lookups_need(self):
        (model := Tied())(ids := np.random.default_rng(0).integers(200, size=(300, 6)))
        model.table.embeddings.assign(noise(200, 32))
        # The lookups are read in 8 directions, and the head gets the other 24, each fainter.
        kernel = np.zeros((32, 32), "float32")
        kernel[:8, 8:] = noise(8, 24, seed=1) * 0.8 ** np.arange(24)
        model.mix.kernel.assign(kernel)
        result = prune(model, 0.85, data=ids, keep=[model.mix.name])
        self.assertLess(result.structure.ranks["table"], 24)
        self.assertLess(error(model(ids), result.model(ids)), 0.05)

    @parameterized.parameters("MultiHeadAttention", "GroupQueryAttention")
    def test_attention_in_a_class_loses_heads_and_rank(self, kind):
        class Block(layers.Layer):
            def __init__(self, **options):
                super().__init__(**options)
                self.attention = attention()

            def call(self, x):
                return self.attention(x, x)

        def attention():
            sizes = (4, 8) if kind == "MultiHeadAttention" else (8, 4, 4)
            return getattr(layers, kind)(*sizes, name="attention")

        keras.utils.set_random_seed(0)
        given, x = keras.Input((4, 32)), noise(150, 4, 32)
        for is_in_class in (False, True):
            part = Block(name="block") if is_in_class else attention()
            model = keras.Model(given, part(given) if is_in_class else part(given, given))
            *inputs, output = (each for each in model.weights if each.name == "kernel")
            for kernel in inputs:
                plant(kernel, [0], 2)
            kit.zero(output, [0], axis=0)
            result = prune(model, 0.4, data=x)
            self.assertEqual(bool(result.structure.ranks), is_in_class)
        self.assertEqual(result.structure[heads := "block/attention/heads"], 3)
        self.assertLess(error(model(x), result.model(x)), 1e-3)
        again = prune(result.model, structure=mt.Structure({heads: [0, 2]}, {heads: 3}))
        self.assertLess(again.model.count_params(), result.model.count_params())
        again.model.save(path := str(pathlib.Path(self.create_tempdir(), "model.keras")))
        self.assertAllClose(mt.load(path, custom_objects={"Block": Block})(x), again.model(x))

    def test_trains_quantizes_and_is_pruned_again(self):
        model, y = thin(kernel_regularizer="l2"), noise(400, 24, seed=5)
        model.compile(keras.optimizers.Adam(1e-4, use_ema=True), "mse", jit_compile=False)
        model.fit(X, model(X), verbose=0)
        small = prune(model, 0.6, data=X).model
        self.assertLen(small.losses, 2)
        before = small(FRESH)
        small.fit(X[:32], y[:32], verbose=0)  # It ends by taking over the averages.
        self.assertBetween(error(before, small(FRESH)), 1e-12, 0.01)
        again = prune(small, 0.7, data=X)
        self.assertLessEqual(kit.count_flops(again.model), 0.7 * kit.count_flops(small))
        small.quantize("int8")
        self.assertEqual(small.get_layer("thin").layers[0].quantization_mode, "int8")
        self.assertLess(error(before, small(FRESH)), 0.02)

    def test_max_drop_finds_a_smaller_model(self):
        found = [prune(thin(), data=noise(700, 32), max_drop=0.02, factor=f) for f in (True, False)]
        self.assertLess(found[0].cost_after, 0.8 * found[1].cost_after)

    def test_a_structure_file_holds_the_ranks(self):
        folder, model = pathlib.Path(self.create_tempdir()), thin()
        result = prune(model, 0.55, data=X, log_dir=folder)
        self.assertIn(
            f"rank {result.structure.ranks['thin']}", (folder / "report.html").read_text("utf-8")
        )
        result.structure.save(folder / "structure.json")
        again = prune(model, structure=folder / "structure.json", data=X)
        self.assertEqual(again.cost_after, result.cost_after)
        self.assertAllClose(again.model(FRESH), result.model(FRESH), atol=1e-2)

    def test_a_stored_structure_of_version_2(self):
        small = mt.prune(model := thin(), structure=SAMPLES / "structure_v2.json").model
        self.assertEqual([each.units for each in small.get_layer("thin").layers], [4, 64])
        self.assertAllClose(small(X), model(X), atol=1e-4)


if __name__ == "__main__":
    tf.test.main()
