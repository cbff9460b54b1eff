import gc
import threading
import weakref

import keras
import numpy as np
import tensorflow as tf
import tf_keras
import tf_slim as slim
from absl.testing import parameterized

import morphtools.v1  # noqa: F401
from morphtools import tpu_util
from tests import devices
from tests.v1_graphs import tpu_loop, v1_graph

tf1 = tf.compat.v1
convert = tpu_util.maybe_convert_to_variable
CONTROL_FLOWS = (("control_flow_v1", False), ("control_flow_v2", True))


def slim_gamma(use_resource=True):
    """Builds a conv with a fused batch norm, and returns the tensor that it takes as gamma."""
    with tf1.variable_scope("model", use_resource=use_resource):
        relu = slim.conv2d(
            tf.ones([1, 5, 5, 3]),
            4,
            3,
            normalizer_fn=slim.batch_norm,
            normalizer_params={"scale": True, "fused": True},
            scope="conv",
        )
    norm = relu.op.inputs[0].op
    assert norm.type == "FusedBatchNormV3", norm.type
    return norm.inputs[1]


def global_variable(name):
    (variable,) = [v for v in tf1.global_variables() if v.op.name == name]
    return variable


def variables_read(graph):
    reads = [op for op in graph.get_operations() if op.type == "ReadVariableOp"]
    return {id(convert(op.outputs[0])) for op in reads}


class V1GraphTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(0, 1, 3000)
    def test_slim_resource_variable_through_identities(self, hops):
        with v1_graph():
            tensor = slim_gamma()
            for _ in range(hops):
                tensor = tf.identity(tensor)
            self.assertIs(convert(tensor), global_variable("model/conv/BatchNorm/gamma"))

    def test_slim_reference_variable_is_left_alone(self):
        with v1_graph():
            tensor = slim_gamma(use_resource=False)
            self.assertEqual(tensor.op.inputs[0].op.type, "VariableV2")
            self.assertIs(convert(tensor), tensor)
            hop = tf.identity(tensor)
            self.assertIs(convert(hop), hop)

    def test_other_values_are_left_alone(self):
        with v1_graph():
            variable = tf1.get_variable("v", [2], use_resource=True)
            others = [
                tf.constant(1.0),
                tf.identity(tf1.placeholder(tf.float32)),
                variable * 2,
                tf.cast(variable, tf.int32),
                variable.handle,
                variable,
                None,
            ]
            for value in others:
                self.assertIs(convert(value), value)

    def test_two_variables_of_one_name(self):
        with v1_graph():
            first = tf.Variable(1.0, name="w")
            second = tf1.get_variable("w", [], use_resource=True)
            self.assertIs(convert(first.read_value()), first)
            self.assertIs(convert(second.read_value()), second)

    def test_works_outside_the_graph_and_its_collections(self):
        with v1_graph():
            variable = tf1.Variable(1.0, use_resource=True, collections=[], trainable=False)
            read = variable.read_value()
        self.assertIs(convert(read), variable)

    def test_imported_meta_graph(self):
        with v1_graph():
            name = slim_gamma().name
            exported = tf1.train.export_meta_graph()
        with v1_graph() as graph:
            tf1.train.import_meta_graph(exported)
            variable = convert(graph.get_tensor_by_name(name))
            self.assertIs(variable, global_variable("model/conv/BatchNorm/gamma"))

    def test_handle_without_a_variable_is_an_error(self):
        with v1_graph():
            handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[])
            read = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32, name="orphan")
            with self.assertRaisesRegex(ValueError, "orphan:0 reads a resource"):
                convert(read)

    @parameterized.named_parameters(*CONTROL_FLOWS)
    def test_tpu_loop(self, control_flow_v2):
        found = []

        def step():
            gamma = slim_gamma()
            found.extend([gamma, convert(gamma)])
            return gamma

        with v1_graph(control_flow_v2):
            tpu_loop(step)
            gamma, during = found
            behind = "Placeholder" if control_flow_v2 else "Enter"
            self.assertEqual(gamma.op.inputs[0].op.type, behind)
            self.assertIs(during, global_variable("model/conv/BatchNorm/gamma"))
            self.assertIs(convert(gamma), during)
            self.assertEqual(tpu_util.get_variable_name(gamma.op), "model/conv/BatchNorm/gamma")

    @parameterized.named_parameters(*CONTROL_FLOWS)
    def test_cond_in_a_tpu_loop(self, control_flow_v2):
        found = []
        with v1_graph(control_flow_v2):
            variable = tf1.get_variable("v", [], use_resource=True)

            def step():
                outside = variable.read_value()

                def branch():
                    found.extend([convert(variable.read_value()), convert(tf.identity(outside))])
                    return outside

                return tf.cond(outside > 0, branch, lambda: 0.0)

            tpu_loop(step)
        self.assertEqual([id(each) for each in found], [id(variable)] * 2)

    @parameterized.named_parameters(*CONTROL_FLOWS)
    def test_loop_state_that_starts_from_a_read_is_no_read(self, control_flow_v2):
        same = []

        def body(state):
            same.append(convert(state) is state)
            return state + 1

        with v1_graph(control_flow_v2):
            variable = tf1.get_variable("v", [], use_resource=True)
            tf1.while_loop(lambda state: state < 3, body, [variable.read_value()])
        self.assertEqual(same, [True])

    def test_replicas_fed_different_variables_are_no_read(self):
        same = []

        def step(x):
            same.append(convert(x) is x)
            return x + 1

        with v1_graph():
            variables = [tf.Variable(1.0), tf.Variable(2.0)]
            tf1.tpu.replicate(step, [[each.read_value()] for each in variables])
        self.assertEqual(same, [True])

    def test_bfloat16_scope(self):
        with v1_graph(), tf1.tpu.bfloat16_scope():
            tensor = tf1.get_variable("v", [2], tf.bfloat16, use_resource=True)
            self.assertEqual(tensor.op.type, "Cast")
            self.assertIs(convert(tensor), tf1.global_variables()[0])

    def test_get_variable_name_refuses_other_ops(self):
        with v1_graph(), self.assertRaisesRegex(ValueError, "Expected a ReadVariableOp"):
            tpu_util.get_variable_name(tf.constant(1.0).op)


class FunctionTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(False, True)
    def test_nested_functions_loops_and_conds(self, jit_compile):
        twins = [tf.Variable(1.0, name="w"), tf.Variable(2.0, name="w")]
        found = []

        @tf.function(jit_compile=jit_compile)
        def inner(x):
            for _ in tf.range(2):
                if x > 0:
                    found[:] = [convert(tf.identity(each)) for each in twins]
                    x += twins[0] + twins[1]
            return x

        self.assertEqual(tf.function(lambda x: inner(x))(tf.constant(1.0)), 7.0)
        self.assertEqual([id(each) for each in found], [id(each) for each in twins])

    def test_read_returned_by_a_nested_function(self):
        variables = [tf.Variable(1.0), tf.Variable(2.0)]
        inner = tf.function(lambda x: (x, variables[1].read_value(), x + 1))
        graph = tf.function(lambda: inner(variables[0].read_value())).get_concrete_function().graph
        passed, read, computed = graph.outputs
        self.assertIs(convert(passed), variables[0])
        self.assertIs(convert(read), variables[1])
        self.assertIs(convert(computed), computed)

    def test_variable_passed_as_an_argument(self):
        same = []

        @tf.function
        def read(variable):
            same.append(convert(variable.read_value()) is variable)

        read(tf.Variable(1.0))
        self.assertEqual(same, [True])

    def test_eager_tensor_is_left_alone(self):
        tensor = tf.Variable(1.0).read_value()
        self.assertIs(convert(tensor), tensor)

    @parameterized.named_parameters(("keras", keras), ("tf_keras", tf_keras))
    def test_keras_model(self, library):
        layers = library.layers
        model = library.Sequential(
            [library.Input((4, 4, 3)), layers.Conv2D(4, 3), layers.BatchNormalization()]
        )
        traced = tf.function(lambda x: model(x)).get_concrete_function(tf.ones([1, 4, 4, 3]))
        weights = [w.value if library is keras else w for w in model.weights]
        self.assertEqual(variables_read(traced.graph), {id(w) for w in weights})

    def test_loaded_saved_model(self):
        module = tf.Module()
        module.a, module.b = tf.Variable(1.0, name="w"), tf.Variable(2.0, name="w")
        module.reads = tf.function(lambda: (module.b.read_value(), module.a.read_value()), [])
        tf.saved_model.save(module, self.get_temp_dir())
        loaded = tf.saved_model.load(self.get_temp_dir())
        for function in (loaded.reads, tf.function(lambda: loaded.reads())):
            first, second = function.get_concrete_function().graph.outputs
            self.assertIs(convert(first), loaded.b)
            self.assertIs(convert(second), loaded.a)

    @parameterized.named_parameters(
        ("mirrored", devices.mirrored_strategy, 2), ("tpu", devices.tracing_tpu_strategy, 1)
    )
    def test_strategy_gives_the_distributed_variable(self, make_strategy, traces):
        strategy = make_strategy()
        with strategy.scope():
            tf.Variable(0.0, name="w")
            variable = tf.Variable(1.0, name="w")
        found = []

        def step():
            read = tf.identity(variable)
            found.append((read, convert(read)))
            return read

        @tf.function
        def run():
            return strategy.run(step)

        run.get_concrete_function()
        self.assertLen(found, traces)
        for read, during in found:
            self.assertIs(during, variable)
            self.assertIs(convert(read), variable)


class WriteToVariableTest(parameterized.TestCase, tf.test.TestCase):
    def test_starts_at_zero_and_is_written_when_the_copy_runs(self):
        with v1_graph(), tf1.Session() as session:
            with tf1.variable_scope("scope", initializer=tf1.ones_initializer()):
                tensor = tf.constant([1.0, 2.0], name="foo")
                copy = tpu_util.write_to_variable(tensor)
            variable = tpu_util.var_store[tensor]
            self.assertIs(tpu_util.var_store[copy], variable)
            self.assertEqual(variable.op.name, "tpu_util__scope/foo")
            self.assertEmpty(tf1.trainable_variables())
            session.run(tf1.global_variables_initializer())
            self.assertAllEqual(session.run(variable), [0, 0])
            self.assertAllEqual(session.run(copy), [1, 2])
            self.assertAllEqual(session.run(variable), [1, 2])

    @parameterized.parameters(True, False, tf1.AUTO_REUSE)
    def test_reuse_follows_the_argument_not_the_scope(self, reuse):
        with v1_graph():
            old, new = tf.constant(1.0), tf.constant(2.0)
            first = tpu_util.write_to_variable(old)
            with tf1.variable_scope(tf1.get_variable_scope(), reuse=reuse):
                with self.assertRaisesRegex(ValueError, "fail_if_exists=False"):
                    tpu_util.write_to_variable(old)
                second = tpu_util.write_to_variable(old, fail_if_exists=False)
                self.assertIs(tpu_util.var_store[second], tpu_util.var_store[first])
                self.assertLen(tf1.global_variables(), 1)
                tpu_util.write_to_variable(new)
                self.assertLen(tf1.global_variables(), 2)

    def test_two_outputs_of_one_op(self):
        with v1_graph(), tf1.Session() as session:
            halves = tf.split(tf.constant([1, 2]), 2)
            copies = [tpu_util.write_to_variable(half) for half in halves]
            session.run(tf1.global_variables_initializer())
            session.run(copies)
            self.assertAllEqual(session.run([tpu_util.var_store[h] for h in halves]), [[1], [2]])

    def test_tensor_of_a_graph_that_is_not_the_default(self):
        with v1_graph() as graph:
            tensor = tf.constant(3.0)
        tpu_util.write_to_variable(tensor)
        self.assertIs(tpu_util.var_store[tensor].graph, graph)

    @parameterized.named_parameters(*CONTROL_FLOWS)
    def test_v1_loop(self, control_flow_v2):
        with v1_graph(control_flow_v2), tf1.Session() as session:
            end = tf1.while_loop(lambda i: i < 5, lambda i: tpu_util.write_to_variable(i + 1), [0])
            session.run(tf1.global_variables_initializer())
            session.run(end)
            self.assertEqual(session.run(tf1.global_variables()), [5])

    @parameterized.named_parameters(*CONTROL_FLOWS)
    def test_host_reads_a_value_from_a_tpu_loop(self, control_flow_v2):
        copies = []

        def step():
            copies.append(tpu_util.write_to_variable(tf.random.uniform([3])))
            return copies[0]

        with v1_graph(control_flow_v2):
            tpu_loop(step)
            with tpu_util.run_on_cpu():
                mirror = tpu_util.read_from_variable(copies[0])
            self.assertIs(mirror, tf1.global_variables()[0])
            for op in (mirror.op, mirror.initializer):
                self.assertNotIn("_tpu_replicate", op.node_def.attr)

    @parameterized.product(jit_compile=[False, True], steps=[1, 3])
    def test_function_with_a_loop(self, jit_compile, steps):
        mirrors = []

        @tf.function(jit_compile=jit_compile)
        def double(x):
            for _ in tf.range(steps):
                x = tpu_util.write_to_variable(2 * x)
                mirrors.append(weakref.ref(tpu_util.var_store[x]))
            return x

        # The second shape makes a later trace, in which tf.function forbids new variables.
        for start in (np.float32([1, 2]), np.float32([5])):
            double.get_concrete_function(tf.constant(start))
            gc.collect()
            self.assertAllEqual(mirrors[-1](), 0 * start)
            self.assertAllEqual(double(tf.constant(start)), start * 2**steps)
            self.assertAllEqual(mirrors[-1](), start * 2**steps)

    def test_unknown_batch_size(self):
        write = tf.function(tpu_util.write_to_variable, [tf.TensorSpec([None, 2])])
        variable = tpu_util.var_store[write.get_concrete_function().inputs[0]]
        for rows in (3, 1):
            write(tf.ones([rows, 2]))
            self.assertAllEqual(variable.numpy(), np.ones([rows, 2]))

    def test_each_replica_has_its_own_variable(self):
        strategy = devices.mirrored_strategy()
        mirrors = []

        def step():
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            mirrors.append(tpu_util.var_store[tpu_util.write_to_variable(replica + 10)])

        tf.function(lambda: strategy.run(step))()
        self.assertEqual([mirror.numpy() for mirror in mirrors], [10, 11])

    def test_eager(self):
        tensor = tf.constant([4.0])
        copy = tpu_util.write_to_variable(tensor)
        self.assertAllEqual(tpu_util.var_store[copy], [4])
        with self.assertRaisesRegex(ValueError, "already written"):
            tpu_util.write_to_variable(tensor)

    def test_gradient_flows_through_the_copy(self):
        x = tf.Variable(3.0)
        with tf.GradientTape() as tape:
            y = tf.function(lambda: tpu_util.write_to_variable(x * x))()
        self.assertEqual(tape.gradient(y, x), 6.0)

    def test_store_lets_dead_graphs_go(self):
        gc.collect()
        before = len(tpu_util.var_store)
        with v1_graph() as graph:
            tpu_util.write_to_variable(tf.constant(1.0))
        traced = tf.function(tpu_util.write_to_variable).get_concrete_function(tf.ones([]))
        self.assertLen(tpu_util.var_store, before + 4)
        graphs = [weakref.ref(graph), weakref.ref(traced.graph)]
        del graph, traced
        gc.collect()
        self.assertEqual([each() for each in graphs], [None, None])
        self.assertLen(tpu_util.var_store, before)

    def test_is_intermediate_var(self):
        copy = tpu_util.write_to_variable(tf.constant(0.0))
        self.assertTrue(tpu_util.is_intermediate_var(tpu_util.var_store[copy]))
        self.assertFalse(tpu_util.is_intermediate_var(tf.Variable(0.0, name="tpu_util__eager")))

    def test_refuses_what_is_not_a_tensor(self):
        with self.assertRaisesRegex(ValueError, "found list"):
            tpu_util.write_to_variable([1.0])


class RunOnCpuTest(tf.test.TestCase):
    def test_read_from_variable(self):
        copy = tpu_util.write_to_variable(tf.constant(1.0))
        self.assertIs(tpu_util.read_from_variable(copy), copy)
        with tpu_util.run_on_cpu():
            self.assertIs(tpu_util.read_from_variable(copy), tpu_util.var_store[copy])
            with self.assertRaisesRegex(ValueError, "write_to_variable"):
                tpu_util.read_from_variable(tf.constant(2.0))

    def test_nests_and_survives_errors(self):
        with tpu_util.run_on_cpu():
            with self.assertRaises(KeyError), tpu_util.run_on_cpu():
                raise KeyError
            self.assertTrue(tpu_util.is_on_cpu())
        self.assertFalse(tpu_util.is_on_cpu())

    def test_other_threads_are_unaffected(self):
        seen = []
        thread = threading.Thread(target=lambda: seen.append(tpu_util.is_on_cpu()))
        with tpu_util.run_on_cpu():
            thread.start()
            thread.join()
        self.assertEqual(seen, [False])


if __name__ == "__main__":
    tf.test.main()
