import numpy as np
import scipy.optimize
import tensorflow as tf
from absl.testing import parameterized

from morphtools.calibration.regression import Regression, Samples


def rectified_loss(found, wanted):
    return np.mean(np.where(wanted > 0, found - wanted, np.maximum(found, 0)) ** 2)


class RegressionTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.parameters(1, 3)
    def test_the_fit_through_a_relu_is_near_the_optimum(self, parts):
        rng = np.random.default_rng(0)
        x = rng.normal(size=(6000, 4)).astype("float32")
        y = x @ rng.normal(size=(4, 1)).astype("float32")
        y = np.where(y > 0, y + 0.3 * rng.normal(size=y.shape), 4 * y).astype("float32")
        regression = Regression((1, 4, 1), has_intercept=True)

        def add(rows, is_held_out):
            inputs, wanted = x[None, rows], y[None, rows]
            found = inputs @ regression.slope + regression.intercept
            bounds = np.where(wanted > 0, wanted - found, -np.inf), np.maximum(wanted, 0) - found
            regression.add(Samples(inputs, wanted - found, bounds), is_held_out)

        add(slice(600), True)
        for rows in np.array_split(np.arange(600, 6000), parts):
            add(rows, False)
            regression.solve()

        ones = np.hstack([x, np.ones_like(y)]).astype("float64")
        linear = rectified_loss(ones @ np.linalg.lstsq(ones, y)[0], y)
        best = scipy.optimize.minimize(lambda w: rectified_loss(ones @ w, y[:, 0]), np.zeros(5)).fun
        found = rectified_loss(x @ regression.slope[0] + regression.intercept[0], y)
        self.assertGreater(linear, 10 * best)
        self.assertLess(found - best, 0.05 * (linear - best))


if __name__ == "__main__":
    tf.test.main()
