import contextlib
import json
import os
import pathlib
import signal
import socket
import subprocess
import sys

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
from morphtools.cli.config import read_config
from tests import catalogue, devices, kit
from tests.cli.running import run
from tests.shrinking import job, steps

ROOT = pathlib.Path(__file__).parents[2]
CONFIG = "model: tests.shrinking.job:model\ndata: tests.shrinking.job:data\nbudget: 0.4\n"
CONFIG += "epochs: 6\nbatch_size: 16\n"


def all_ops(graph):
    functions = graph.as_graph_def().library.function
    return {op.type for op in graph.get_operations()} | {
        n.op for f in functions for n in f.node_def
    }


class StepTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.product(library=kit.LIBRARIES, method=("saliency", "regularizer"))
    def test_whole_step_traces_under_a_tpu_strategy(self, library, method):
        strategy = devices.tracing_tpu_strategy()
        with strategy.scope():
            model = catalogue.build("residual", library=library)
            model.compile("sgd", "mse", metrics=["mae"])
        loop, _, feeder = steps.before_the_cut(model, method=method)
        traced = loop.train_steps.get_concrete_function(feeder.batches, tf.constant(4))
        self.assertContainsSubset(
            ["TPUReplicateMetadata", "While", "Conv2DBackpropFilter"], all_ops(traced.graph)
        )
        self.assertTrue(
            all(
                spec.shape.is_fully_defined()
                for spec in tf.nest.flatten(feeder.batches.element_spec, True)
            )
        )

    def test_a_model_pruned_from_data_traces_under_a_tpu_strategy(self):
        strategy = devices.tracing_tpu_strategy()
        with strategy.scope():
            model = catalogue.build("residual")
            model.compile("sgd", "mse")
        small = mt.prune(model, 0.7, data=kit.inputs_for(model, 20), verbose=False).model
        self.assertIs(small.distribute_strategy, strategy)
        self.assertLess(small.count_params(), model.count_params())
        loop, _, feeder = steps.before_the_cut(small)
        traced = loop.train_steps.get_concrete_function(feeder.batches, tf.constant(4))
        self.assertIn("TPUReplicateMetadata", all_ops(traced.graph))

    def test_many_steps_for_each_call_under_xla_and_one_trace(self):
        def shrink(**options):
            keras.utils.set_random_seed(0)
            model = job.model()
            model.compile("sgd", "mse", jit_compile=True)
            # The last batch of each pass is short.
            dataset = tf.data.Dataset.from_tensor_slices(job.data()).batch(24)
            options |= {"method": "regularizer", "steps_per_epoch": 60, "verbose": False}
            return mt.shrink(model, dataset, 0.4, 4, **options)

        one_by_one = shrink(steps_per_call=1)
        with steps.recorded_loops() as loops:
            many = shrink()
        self.assertEqual(many.structure.kept, one_by_one.structure.kept)
        self.assertAllClose(many.model.get_weights(), one_by_one.model.get_weights())
        traces = [(each.train_steps, each.train_step) for each, _ in loops]
        self.assertEqual(
            [f.experimental_get_tracing_count() for pair in traces for f in pair], [1] * 4
        )
        self.assertGreater(many.history[0]["penalty"], 0)

    @parameterized.parameters(*kit.LIBRARIES)
    def test_attached_term_takes_the_same_step_on_two_replicas(self, library):
        with devices.mirrored_strategy().scope():
            model = catalogue.build("chain", library=library)
            model.compile(
                kit.library_of(model).optimizers.SGD(1.0), lambda y, logits: 0 * logits[:, 0]
            )
        gamma = model.get_layer("c_bn").gamma
        before = np.abs(gamma.numpy())
        mt.Regularizer(model).attach(1e-5)
        model.fit(kit.inputs_for(model), np.zeros(4), verbose=0)
        self.assertAllClose(before - np.abs(gamma.numpy()), np.full(10, 2e-5 * (9 * 16 * 12 + 5)))

    def test_tf_keras_model_teaches_on_two_replicas(self):
        with devices.mirrored_strategy().scope():
            model = catalogue.build("chain", library="tf_keras")
            model.compile("sgd", "mse")
        x = kit.inputs_for(model, 16)
        result = mt.shrink(model, (x, model(x)), 0.5, batch_size=8, distill=True, verbose=False)
        self.assertLessEqual(kit.count_flops(result.model), kit.count_flops(model) / 2)

    @parameterized.parameters(*kit.LIBRARIES)
    def test_statistics_are_those_of_all_replicas(self, library):
        with kit.using(library) as module, devices.mirrored_strategy().scope():
            norm = module.layers.BatchNormalization()
            body = [norm, module.layers.Dense(8), module.layers.Dense(1)]
            model = module.Sequential([module.Input((1,)), *body])
            model.compile("sgd", "mse")
        x = np.float32([[0], [2], [10], [12]])
        small = mt.shrink(model, (x, x), 0.5, 2, shuffle=False, verbose=False).model
        self.assertAllClose(kit.norms(small)[0].moving_mean.numpy(), [6], rtol=1e-3)

    def test_no_eager_call_takes_more_than_one_replicas_batch(self):
        def eager_sizes(strategy, has_labels):
            sizes = []

            class Counting(keras.layers.Layer):
                def call(self, x):
                    sizes.extend([] if tf.is_symbolic_tensor(x) else [len(x)])
                    return x

            with strategy.scope():
                body = [Counting(), keras.layers.Dense(8), keras.layers.Dense(2)]
                model = keras.Sequential([keras.Input((6,)), *body])
                model.compile("sgd", "mse")
            x, size = job.data()[0], 8 * strategy.num_replicas_in_sync
            data = (x, model(x)) if has_labels else x
            sizes.clear()
            mt.shrink(model, data, 0.5, 1, data, batch_size=size, learning_rate=0.01, verbose=False)
            return sizes

        alone = eager_sizes(tf.distribute.get_strategy(), True)
        self.assertEqual(max(alone), 8)
        # So the memory that setting up takes does not grow with the replicas.
        self.assertEqual(eager_sizes(devices.mirrored_strategy(), True), alone)
        self.assertEqual(max(eager_sizes(devices.mirrored_strategy(), False)), 8)

    def test_batch_must_split_evenly(self):
        with devices.mirrored_strategy().scope():
            model = job.model()
        with self.assertRaisesRegex(mt.MorphtoolsError, "batch of 7 cannot be split"):
            mt.shrink(model, job.data(), 0.5, batch_size=7)


class JobTest(tf.test.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.config = self.folder / "job.yaml"
        self.config.write_text(CONFIG + "out: out")

    def start(self, record, *death, **environment):
        command = [sys.executable, "-m", "tests.shrinking.job", self.config, self.folder / record]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen(
            [*command, *death], cwd=ROOT, env=os.environ | environment, **pipes
        )
        self.addCleanup(process.kill)
        return process

    def finish(self, process, status=0):
        text = process.communicate(timeout=240)[0]
        self.assertEqual(process.returncode, status, text[-3000:])
        return text

    def test_run_killed_at_five_points_ends_as_an_unbroken_one(self):
        self.assertEqual(run("shrink", self.config, "--out", self.folder / "unbroken")[0], 0)
        deaths = [
            ("morphtools.shrinking.cost_ramp:CostRamp.run_round", "12"),
            # With a checkpoint's data written, and the file that names it not yet.
            ("tensorflow:train.CheckpointManager._record_state", "1"),
            ("morphtools.outputs.distances.shift", "1"),  # In the cut.
            ("morphtools.trainer.callbacks:Callbacks.end_epoch", "2"),
            ("morphtools.channels.structure:Structure.save", "1"),  # With the model written.
        ]
        for index, death in enumerate(deaths):
            text = self.finish(self.start("record", *death), -signal.SIGKILL)
            self.assertEqual("Resuming from step" in text, index > 0, text)
        status, text = run("shrink", self.config)
        self.assertEqual((status, "Resuming from step 48" in text), (0, True), text)

        resumed, unbroken = (self.folder / name for name in ("out", "unbroken"))
        self.assertEqual(*((each / "structure.json").read_text() for each in (resumed, unbroken)))
        self.assertAllClose(
            *(mt.load(each / "model.keras").get_weights() for each in (resumed, unbroken))
        )
        self.assertCountEqual(os.listdir(resumed), os.listdir(unbroken))
        self.assertIn("already holds", run("shrink", self.config)[1])

    def start_workers(self, *death):
        with contextlib.ExitStack() as stack:
            sockets = [
                stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)
            ]
            cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]}
        tasks = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
        return [
            self.start(f"{i}.json", *death * i, TF_CONFIG=json.dumps(task))
            for i, task in enumerate(tasks)
        ]

    def test_two_workers_outlive_a_kill_and_end_with_one_model_that_the_chief_writes(self):
        chief, other = self.start_workers("morphtools.trainer.callbacks:Callbacks.end_epoch", "2")
        self.finish(other, -signal.SIGKILL)
        text = self.finish(chief, 2)
        self.assertNotIn("Traceback", text)
        self.assertRegex(text, "morphtools: error: A worker was lost.*same command goes on")

        workers = self.start_workers()
        self.assertIn("Resuming from step 15", "".join(map(self.finish, workers)))
        chief, other = (json.loads((self.folder / f"{i}.json").read_text()) for i in range(2))
        self.assertEqual((chief["kept"], chief["weights"]), (other["kept"], other["weights"]))
        self.assertEqual((chief["writes"] > 0, other["writes"]), (True, 0))
        small, (x, y) = mt.load(self.folder / "out/model.keras"), job.data()
        self.assertLessEqual(kit.count_flops(small), 0.4 * kit.count_flops(job.model()))
        self.assertLess(np.mean((small(x) - y) ** 2), 0.5 * y.var())

    def test_two_workers_refit_and_learn_one_model_with_no_labels(self):
        self.config.write_text(CONFIG.replace("job:data", "job:examples") + "out: out")
        self.assertIn("the given model teaches", "".join(map(self.finish, self.start_workers())))
        chief, other = (json.loads((self.folder / f"{i}.json").read_text()) for i in range(2))
        self.assertEqual((chief["kept"], chief["weights"]), (other["kept"], other["weights"]))

        self.assertEqual(run("shrink", self.config, "--out", self.folder / "alone")[0], 0)
        together, alone = (mt.load(self.folder / name / "model.keras") for name in ("out", "alone"))
        self.assertEqual(*([w.shape for w in each.weights] for each in (together, alone)))
        outputs = np.asarray(alone(job.examples()))
        self.assertLess(np.var(together(job.examples()) - outputs), 0.05 * outputs.var())

    def test_tpu_config_with_every_path_in_a_bucket(self):
        path = ROOT / "configs/tpu_v5e.yaml"
        self.assertEqual(read_config(path).out, "gs://your-bucket/shrunk")
        # TensorFlow's file system in memory stands in for the bucket, and a CPU for the TPU.
        model = kit.keras_model((4, 4, 3))(
            lambda x: kit.head(kit.conv(kit.conv(x, 384, "a"), 384))
        )()
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.save(self.folder / "model.keras")
        np.savez(self.folder / "images.npz", x=kit.inputs_for(model, 16), y=np.arange(16) % 5)
        for name in ("model.keras", "images.npz"):
            tf.io.gfile.copy(self.folder / name, f"ram://bucket/{name.removesuffix('.npz')}", True)
        text = (
            path.read_text()
            .replace("gs://your-bucket", "ram://bucket")
            .replace("epochs: 30", "epochs: 2")
        )
        with tf.io.gfile.GFile("ram://bucket/job.yaml", "w") as file:
            file.write(text)
        self.assertIn("no TPU kernels", run("shrink", "ram://bucket/job.yaml")[1])

        tf.io.gfile.remove("ram://bucket/job.yaml")  # That file system would append.
        with tf.io.gfile.GFile("ram://bucket/job.yaml", "w") as file:
            file.write(text.replace("tpu: local", ""))
        status, printed = run("shrink", "ram://bucket/job.yaml")
        self.assertEqual(status, 0, printed)
        small = mt.load("ram://bucket/shrunk/model.keras")
        self.assertLess(small.count_params(), model.count_params())
        policies = [small.get_layer(name).dtype_policy.name for name in ("a", "logits")]
        self.assertEqual(policies, ["mixed_bfloat16", "float32"])


if __name__ == "__main__":
    tf.test.main()
