import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

from morphtools.calibration import brain_surgeon, linear_maps
from morphtools.calibration.moments import Moments
from morphtools.frontend import keras_adapter
from morphtools.graph.interpreter import Interpreter

IMAGE, VOLUME = (7, 6, 4), (5, 4, 6, 2)
RNG = np.random.default_rng(0)


class LinearMapTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(
        ("dense", (3, 5), lambda: layers.Dense(4)),
        ("to_heads", (3, 5), lambda: layers.EinsumDense("abc,cde->abde", (3, 2, 4))),
        ("from_heads", (3, 2, 4), lambda: layers.EinsumDense("abcd,edc->aeb", (5, 3))),
        ("transposed_kernel", (3, 5), lambda: layers.EinsumDense("abc,dce->abde", (3, 2, 4))),
        ("experts", (3, 2, 4), lambda: layers.EinsumDense("abed,edf->abef", (3, 2, 5))),
        ("experts_last", (2, 3, 4), lambda: layers.EinsumDense("aebd,dfe->afbe", (5, 3, 2))),
        ("conv1d", (9, 3), lambda: layers.Conv1D(4, 3, 2, "causal")),
        ("valid", IMAGE, lambda: layers.Conv2D(5, (3, 2), (2, 1))),
        ("same", IMAGE, lambda: layers.Conv2D(5, (4, 3), 2, "same")),
        ("dilated", IMAGE, lambda: layers.Conv2D(5, 3, padding="same", dilation_rate=2)),
        ("depthwise", IMAGE, lambda: layers.DepthwiseConv2D(3, 2, "same", depth_multiplier=2)),
        ("transposed", IMAGE, lambda: layers.Conv2DTranspose(3, (3, 4), 2, "same")),
        ("transposed_valid", IMAGE, lambda: layers.Conv2DTranspose(3, 2, 3)),
        ("grouped", IMAGE, lambda: layers.Conv2D(6, 3, groups=2)),
        ("conv3d", VOLUME, lambda: layers.Conv3D(3, 2, 2, "same")),
        ("transposed3d", VOLUME, lambda: layers.Conv3DTranspose(3, 3, 2)),
    )
    def test_rows_times_the_matrix_are_the_output(self, shape, make):
        model = keras.Sequential([keras.Input(shape), make()])
        graph = keras_adapter.trace_at(model, tf.TensorSpec((2, *shape)))
        ((use,),) = linear_maps.find(graph).values()
        x = tf.constant(RNG.normal(size=(2, *shape)), tf.float32)
        data, output = Interpreter(graph).function([use.data, use.output])([x])
        shape, kernel = tuple(output.shape), use.variable.numpy()
        flat = use.flat(output, shape).numpy()
        product = use.inputs(data, shape, np.arange(len(flat))).numpy() @ use.matrices(kernel)
        self.assertAllClose(product, use.grouped(flat), atol=1e-5)
        self.assertAllEqual(use.kernel(use.matrices(kernel)), kernel)


class MomentsTest(tf.test.TestCase):
    def test_far_from_zero_and_over_several_blocks(self):
        x, y = 100 + RNG.normal(size=(2, 2500, 1300)), RNG.normal(size=(2, 2500, 3))
        moments = Moments()
        for rows in np.array_split(np.arange(2500), 7):
            moments.add(x[:, rows], y[:, rows])
        for centred in (False, True):
            a = x - centred * x.mean(1, keepdims=True)
            xx, xy = moments.second(centred), moments.cross(centred)
            self.assertAllClose(xx, a.swapaxes(1, 2) @ a / 2500, atol=1e-4)
            self.assertAllClose(xy, a.swapaxes(1, 2) @ y / 2500, atol=1e-4)


class BrainSurgeonTest(tf.test.TestCase):
    def test_order_is_that_of_least_squares_by_brute_force(self):
        x = RNG.normal(size=(200, 14)) @ RNG.normal(size=(14, 14))
        kernel, channels = RNG.normal(size=(14, 3)), np.repeat(np.arange(-1, 6), 2)
        second = x.T @ x / 200
        damped = second + 0.01 * np.trace(second) / 14 * np.eye(14)

        def error(gone):
            kept = ~np.isin(channels, gone)
            change = -kernel.copy()
            change[kept] += np.linalg.solve(damped[kept][:, kept], damped[kept] @ kernel)
            return np.trace(change.T @ damped @ change)

        order = []
        for _ in range(6):
            order.append(min(set(range(6)) - set(order), key=lambda each: error([*order, each])))
        block = brain_surgeon.Block.of(second, kernel, np.eye(3), channels)
        harms = brain_surgeon.greedy_obs_scores([block], np.zeros(6))
        self.assertAllEqual(np.argsort(harms), order)
        self.assertAllClose(harms.min(), error(order[:1]), rtol=2e-3)


if __name__ == "__main__":
    tf.test.main()
