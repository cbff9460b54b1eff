import numpy as np
import tensorflow as tf
import tf_slim as slim
from absl.testing import parameterized

import morphtools
from morphtools.v1.framework import generic_regularizers, tpu_util
from morphtools.v1.network_regularizers import (
    cost_calculator,
    flop_regularizer,
    latency_regularizer,
    logistic_sigmoid_regularizer,
    model_size_regularizer,
    resource_function,
)
from morphtools.v1.probabilistic_gating import activation_gating
from morphtools.v1.tools import structure_exporter
from tests.v1 import slim_models
from tests.v1_graphs import run_on_host, tpu_loop, v1_graph

tf1 = tf.compat.v1
GammaFlops = flop_regularizer.GammaFlopsRegularizer


def op(name):
    return tf1.get_default_graph().get_operation_by_name(name)


def gamma(scope, width):
    return np.abs(slim_models.fill(f"{scope}/BatchNorm/gamma", [width]))


class GraphTestCase(parameterized.TestCase, tf.test.TestCase):
    def start(self, name):
        self.enter_context(v1_graph())
        self.run_ = self.enter_context(tf1.Session()).run
        _, output = slim_models.MODELS[name]()
        slim_models.fill_variables(tf1.get_default_session())
        return [output.op]


class Scaled(generic_regularizers.OpRegularizer):
    def __init__(self, inner, factor):
        self.inner, self.factor = inner, factor

    @property
    def regularization_vector(self):
        return self.factor * self.inner.regularization_vector

    @property
    def alive_vector(self):
        return ~self.inner.alive_vector


class FacadeTest(GraphTestCase):
    def test_tpu_util_is_the_one_module(self):
        self.assertIs(tpu_util, morphtools.tpu_util)

    def test_names(self):
        ends = self.start("chain")
        flops = GammaFlops(ends, 0.1)
        latency = latency_regularizer.GroupLassoLatencyRegularizer(ends, 0.1, "P4", 2, 0.5)
        self.assertIsInstance(flops, generic_regularizers.NetworkRegularizer)
        self.assertEqual((flops.name, flops.cost_name), ("GammaFlops", "FLOPs"))
        self.assertEqual((latency.name, latency.cost_name), ("Latency", "P4 Latency"))

    def test_cost_and_term_of_some_ops(self):
        regularizer = GammaFlops(self.start("chain"), 0.1)
        conv2, first, second = [op("conv2/Conv2D")], gamma("conv1", 12), gamma("conv2", 12)
        coefficient = 2 * 15 * 64
        self.assertEqual(self.run_(regularizer.get_cost(conv2)), coefficient * 8 * 8)
        term = self.run_(regularizer.get_regularization_term(conv2))
        self.assertAllClose(term, coefficient * 8 * (first.sum() + second.sum()))
        self.assertEqual(self.run_(regularizer.get_cost([op("conv2/Relu")])), 0)
        self.assertEqual(self.run_(regularizer.get_cost([])), 242000)
        self.assertEqual(resource_function.flop_coeff(conv2[0]), coefficient)
        self.assertEqual(resource_function.num_weights_coeff(conv2[0]), 15)

    def test_coefficients_and_hardware_tables(self):
        self.start("unet")
        self.assertEqual(resource_function.flop_coeff(op("deconv/conv2d_transpose")), 2 * 16 * 64)
        self.assertEqual(resource_function.flop_coeff(op("down/Relu")), 0)
        self.assertEqual(resource_function.PEAK_COMPUTE["V100"], 125000)
        self.assertEqual(dict(resource_function.MEMORY_BANDWIDTH)["TPUv2"], 300)

    def test_manager(self):
        ends = self.start("concat")
        manager = GammaFlops(ends, 0.1, regularizer_blacklist=["left"]).op_regularizer_manager
        joined = manager.get_regularizer(op("concat"))
        scores = np.concatenate([np.zeros(11), gamma("right", 11), gamma("stem", 8)])
        self.assertAllClose(self.run_(joined.regularization_vector), scores)
        self.assertAllEqual(self.run_(joined.alive_vector), (scores > 0.1) | (scores == 0))
        self.assertIsNone(manager.get_regularizer(op("left/Conv2D")))
        self.assertTrue(manager.is_source_op(op("stem/BatchNorm/FusedBatchNormV3")))
        self.assertFalse(manager.is_source_op(op("stem/Conv2D")))
        self.assertContainsSubset([op("inputs"), op("mix/Relu")], manager.ops)

    def test_decorator_applies_before_grouping(self):
        regularizer = GammaFlops(self.start("residual"), 0.1, Scaled, {"factor": 3.0})
        tied = regularizer.op_regularizer_manager.get_regularizer(op("conv1/Conv2D"))
        gammas = np.stack([gamma("conv1", 16), gamma("conv3", 16)])
        self.assertAllClose(self.run_(tied.regularization_vector), 3 * gammas.max(0))
        self.assertAllEqual(self.run_(tied.alive_vector), (gammas <= 0.1).any(0))

    def test_nothing_to_regularize_warns(self):
        with self.assertWarnsRegex(UserWarning, "no batch-norm gamma"):
            regularizer = model_size_regularizer.GammaModelSizeRegularizer(
                self.start("conv3d"), 0.1
            )
        values = self.run_([regularizer.get_regularization_term(), regularizer.get_cost()])
        self.assertEqual(values, [0, 27 * 2 * 9 + 9 * 9 * 14 + 14 * 10])

    @parameterized.parameters(
        ({"force_group": "conv1"}, TypeError, "list of regular"),
        ({"regularizer_blacklist": "conv1"}, TypeError, "list of regular"),
        ({"force_group": ["conv1", "absent"]}, ValueError, "absent"),
        ({"regularizer_blacklist": ["absent"]}, ValueError, "absent"),
        ({"force_group": ["conv[23]/Relu"]}, ValueError, "of one width"),
    )
    def test_mistakes(self, arguments, kind, message):
        with self.assertRaisesRegex(kind, message):
            GammaFlops(self.start("chain"), 0.1, **arguments)

    def test_adds_few_ops_to_resnet_50(self):
        with v1_graph() as graph:
            _, output = slim_models.MODELS["resnet_v1_50"]()
            before = len(graph.get_operations())
            regularizer = GammaFlops([output.op], 0.1)
            regularizer.get_regularization_term()
            regularizer.get_cost()
            self.assertLess(len(graph.get_operations()) - before, 199)


def weight_normalized(kernel):
    return kernel * tf.math.rsqrt(tf.reduce_sum(kernel**2, [0, 1, 2])) * [1.0, 0.0, 1.0, 1.0]


def spectrally_normalized(kernel):
    return kernel / tf.norm(tf.ones([1, 3]) @ tf.reshape(kernel, [3, 4]))


class ComputedKernelTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(
        ("fake_quantized", tf.quantization.fake_quant_with_min_max_args),
        ("masked", lambda kernel: kernel * [1.0, 0.0, 1.0, 0.0]),
        ("weight_normalized", weight_normalized),
        ("spectrally_normalized", spectrally_normalized),
        ("joined", lambda kernel: tf.concat([kernel[..., 2:], 0 * kernel[..., :2]], 3)),
    )
    def test_group_lasso_scores_the_kernel_that_the_op_reads(self, compute):
        with v1_graph(), tf1.Session() as session:
            stored = tf1.get_variable(
                "w", initializer=np.float32(np.arange(12).reshape(1, 1, 3, 4))
            )
            kernel = compute(stored / 4)
            net = tf.nn.conv2d(tf.random.normal([1, 3, 3, 3]), kernel, 1, "SAME")
            regularizer = flop_regularizer.GroupLassoFlopsRegularizer([net.op], 0.1)
            term = regularizer.get_regularization_term()
            session.run(stored.initializer)
            cost, term, kernel, (gradient,) = session.run(
                [regularizer.get_cost(), term, kernel, tf.gradients(term, stored)]
            )
        scores = np.sqrt(np.mean(kernel**2, (0, 1, 2)))
        self.assertAllClose([cost, term], [54 * (scores > 0.1).sum(), 54 * scores.sum()])
        self.assertTrue(np.isfinite(gradient).all())

    def test_constant_kernels(self):
        with v1_graph(), tf1.Session() as session:
            net = tf.nn.conv2d(tf.zeros([1, 3, 3, 3]), tf.ones([1, 1, 3, 2]), 1, "SAME")
            logits = tf.reduce_mean(net, [1, 2]) @ tf.constant([[1.0, 0.0], [1.0, 0.0]])
            regularizers = [
                flop_regularizer.GroupLassoFlopsRegularizer([end.op], 0.1) for end in (net, logits)
            ]
            self.assertEqual(session.run([each.get_cost() for each in regularizers]), [108, 112])

    def test_gammas_of_a_net_that_trains_with_quantization(self):
        def quantized(x):
            return tf1.fake_quant_with_min_max_vars(x, -6.0, 6.0)

        with v1_graph(), tf1.Session() as session:
            x = tf1.placeholder(tf.float32, [None, 2, 2, 3])
            for name, shape in (("a", [1, 1, 3, 4]), ("b", [1, 1, 4, 2])):
                x = tf.nn.conv2d(x, quantized(tf1.get_variable(name, shape)), 1, "SAME")
                first_dead = {"gamma": tf1.constant_initializer(np.arange(shape[-1]))}
                x = quantized(slim.batch_norm(x, scale=True, param_initializers=first_dead))
            cost = GammaFlops([x.op], 0.1).get_cost()
            session.run(tf1.global_variables_initializer())
            self.assertEqual(session.run(cost), 2 * 4 * (3 * 3 + 3 * 1))


class ResourceFunctionTest(GraphTestCase):
    @parameterized.parameters(
        ("flop_function", 2 * 2 * 16 * 9 * 2 * 5, 2 * 2 * 16 * 9 * (2 * 7 + 5 * 3)),
        ("model_size_function", 9 * 2 * 5, 9 * (2 * 7 + 5 * 3)),
        ("activation_count_function", 5, 7),
        ("memory_function", 4 * (2 * (64 * 2 + 16 * 5) + 90), 4 * (2 * (64 * 3 + 16 * 7) + 261)),
    )
    def test_strided_conv_at_batch_2(self, name, cost, term):
        with v1_graph(), tf1.Session() as session:
            conv = tf.nn.conv2d(tf.ones([1, 8, 8, 3]), tf.ones([3, 3, 3, 6]), 2, "SAME").op
            function = getattr(resource_function, name)
            found = [function(conv, is_term, 2, 5, 3, 7, batch_size=2) for is_term in (False, True)]
            found.append(function(tf.tanh(conv.outputs[0]).op, False, 2, 5, 3, 7))
            self.assertAllEqual(session.run(tf.stack(found)), [cost, term, 0])

    def test_calculator_with_a_users_function(self):
        def inputs_of_convs(op, is_term, alive_in, alive_out, scores_in, scores_out):
            return (scores_in if is_term else alive_in) if op.type == "Conv2D" else 0

        manager = GammaFlops(self.start("chain"), 0.1).op_regularizer_manager
        calculator = cost_calculator.CostCalculator(manager, inputs_of_convs)
        ops = [op("conv1/Conv2D"), op("conv2/Conv2D"), op("conv2/Relu")]
        found = self.run_([calculator.get_cost(ops), calculator.get_regularization_term(ops)])
        self.assertAllClose(found, [ops[0].inputs[0].shape[-1] + 8, gamma("conv1", 12).sum()])

    def test_mistakes(self):
        regularizer = GammaFlops(self.start("chain"), 0.1)
        manager = regularizer.op_regularizer_manager
        with self.assertRaisesRegex(ValueError, "op_regularizer_manager, found GammaFlops"):
            cost_calculator.CostCalculator(regularizer, resource_function.flop_function)
        with self.assertRaisesRegex(ValueError, "must be a function"):
            cost_calculator.CostCalculator(manager, "flops")
        with self.assertRaisesRegex(ValueError, "None for the Conv2D op 'conv1/Conv2D'"):
            cost_calculator.CostCalculator(manager, lambda *_: None).get_cost()
        with self.assertRaisesRegex(ValueError, "Did you mean 'V100'"):
            resource_function.latency_function_factory("V10", 1)


def gated_net(is_training=True, **options):
    gate = activation_gating.gated_relu_activation(is_training=is_training, **options)
    x = slim.conv2d(tf.ones([1, 2, 2, 3]), 4, 1, activation_fn=gate, scope="conv")
    return slim.conv2d(x, 2, 1, scope="logits")


class GatingTest(GraphTestCase):
    def setUp(self):
        super().setUp()
        self.logits = np.float32([-30, 30, -1, 1])

    def session_with_logits(self):
        session = self.enter_context(tf1.Session())
        session.run(tf1.global_variables_initializer())
        (variable,) = [v for v in tf1.trainable_variables() if "mask_logits" in v.name]
        variable.load(self.logits, session)
        return session

    @parameterized.parameters(
        ({}, [1, 1, 0, 0.7310586]),
        ({"keep_first_channel_alive": False, "soft_mask_for_inference": False}, [0, 1, 0, 1]),
    )
    def test_inference(self, options, mask):
        self.enter_context(v1_graph())
        gated = activation_gating.logistic_sigmoid_gating(tf.ones([1, 4]), 1, False, **options)
        self.assertAllClose(self.session_with_logits().run(gated), [mask])

    def test_term_on_probabilities(self):
        self.enter_context(v1_graph())
        regularizer = flop_regularizer.LogisticSigmoidFlopsRegularizer(
            [gated_net().op], False, 0.25, False
        )
        tensors = regularizer.get_cost(), regularizer.get_regularization_term()
        self.assertAllClose(self.session_with_logits().run(tensors), [40 * 3, 40 * 2])

    def test_subclass_with_its_own_calculator(self):
        class Channels(logistic_sigmoid_regularizer.LogisticSigmoidRegularizer):
            def get_calculator(self):
                function = resource_function.activation_count_function
                return cost_calculator.CostCalculator(self.op_regularizer_manager, function)

        self.enter_context(v1_graph())
        arguments = [gated_net().op], False, 0.25, False
        own = Channels(*arguments)
        stock = flop_regularizer.LogisticSigmoidFlopsRegularizer(*arguments).get_calculator()
        tensors = own.get_cost(), own.get_regularization_term(), stock.get_cost()
        self.assertAllClose(self.session_with_logits().run(tensors), [3 + 2, 2, 40 * 3])

    def test_term_on_the_mask_that_the_model_drew(self):
        self.enter_context(v1_graph())
        regularizer = flop_regularizer.LogisticSigmoidFlopsRegularizer([gated_net().op])
        exporter = structure_exporter.StructureExporter(regularizer.op_regularizer_manager)
        final_mask = op("conv/logistic_sigmoid_gating/LogisticSigmoidGating").outputs[0]
        tensors = final_mask, regularizer.get_regularization_term()
        session, terms = self.session_with_logits(), set()
        for _ in range(30):
            mask, term = session.run(tensors)
            self.assertEqual(mask[0], 1)
            self.assertAllClose(term, 40 * mask[1:].sum())
            alive = session.run(exporter.tensors)["conv/Conv2D"]
            self.assertAllEqual(alive, [False, *(mask[1:] >= 0.1)])
            terms.add(round(term))
        self.assertGreater(len(terms), 1)

    def test_annealing_hardens_the_mask(self):
        self.enter_context(v1_graph())
        step = tf1.placeholder(tf.int64, [])
        gated = activation_gating.logistic_sigmoid_gating(
            tf.ones([1, 4]), 1, True, 1e4, annealing_rate=10, global_step=step
        )
        session = self.session_with_logits()
        self.assertAllClose(session.run(gated, {step: 0})[0, 1], 0.5, atol=0.01)
        self.assertAllClose(session.run(gated, {step: 60})[0, 1], 1)

    def test_layer(self):
        layer = activation_gating.LogisticSigmoidGating(axis=1, log_odds_init=-1.0)
        self.assertAllEqual(layer(tf.ones([1, 3]), False), [[1, 0, 0]])
        self.assertAllEqual(layer(tf.ones([1, 3]), True), [layer.mask])

    @parameterized.parameters({"temperature": 1}, {"temperature": -1.0}, {"annealing_rate": 5})
    def test_mistakes(self, **options):
        with self.assertRaisesRegex(ValueError, next(iter(options))):
            activation_gating.LogisticSigmoidGating(**options)

    @parameterized.parameters(False, True)
    def test_gates_in_a_tpu_loop_are_exported_on_the_host(self, control_flow_v2):
        self.enter_context(v1_graph(control_flow_v2))
        made = []

        def step():
            ends = [gated_net().op]
            made.append(latency_regularizer.LogisticSigmoidLatencyRegularizer(ends, "TPUv2"))
            return made[0].get_regularization_term()

        tpu_loop(step)
        exporter = structure_exporter.StructureExporter(made[0].op_regularizer_manager)
        (mirror,) = filter(tpu_util.is_intermediate_var, tf1.global_variables())
        (alive,) = run_on_host(
            mirror.assign([0, 1, 0, 1], read_value=False), exporter.tensors
        ).values()
        self.assertAllEqual(alive, [False, True, False, True])


if __name__ == "__main__":
    tf.test.main()
