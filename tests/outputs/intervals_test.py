"""Draws samples from a known population, and counts how often each interval holds the truth."""

import numpy as np
import scipy.special
import scipy.stats
import tensorflow as tf
from absl.testing import parameterized

from morphtools._util import figures
from morphtools.outputs import tallies
from morphtools.outputs.kinds import Kind

DRAWS, EXAMPLES, POPULATION = 400, 200, 100_000


def population(positions, columns):
    """Some examples move further than others, with all their positions."""
    rng = np.random.default_rng(0)
    old = 2 * rng.normal(size=(POPULATION, positions, columns))
    moves = rng.normal(size=old.shape) * rng.uniform(0.2, 1, (POPULATION, 1, 1))
    return np.float32(old), np.float32(old + moves)


def divergence(old, new):
    return (
        scipy.special.rel_entr(*(scipy.special.softmax(a, -1) for a in (old, new))).sum(-1).mean()
    )


def cosine(old, new):
    return np.mean(
        (old * new).sum(-1) / np.linalg.norm(old, axis=-1) / np.linalg.norm(new, axis=-1)
    )


TRUTHS = {
    "agreement": lambda old, new: np.mean(old.argmax(-1) == new.argmax(-1)),
    "kl": divergence,
    "r2": lambda old, new: 1 - np.mean(np.square(new - old).mean((0, 1)) / old.var((0, 1))),
    "spearman": lambda old, new: scipy.stats.spearmanr(old.ravel(), new.ravel()).statistic,
    "cosine": cosine,
}


class IntervalTest(parameterized.TestCase, tf.test.TestCase):
    def assert_covers(self, found, truth):
        covers = [low <= truth <= high for low, high in (each.interval for each in found)]
        self.assertBetween(np.mean(covers), 0.92, 0.98)

    @parameterized.named_parameters(
        ("classes", lambda: tallies.Classes(Kind.LOGITS), 1, 5),
        ("tokens", lambda: tallies.Classes(Kind.LOGITS), 6, 5),
        ("columns", tallies.Columns, 1, 3),
        ("ranks", tallies.Ranks, 1, 1),
        ("vectors", tallies.Vectors, 2, 8),
    )
    def test_fidelity(self, make, positions, columns):
        (old, new), found = population(positions, columns), []
        real, groups = np.ones((EXAMPLES, positions), bool), np.arange(EXAMPLES) % tallies.GROUPS
        for rows in np.random.default_rng(1).integers(POPULATION, size=(DRAWS, EXAMPLES)):
            (tally := make()).add(old[rows], new[rows], real, groups)
            found.append(tally.figures(EXAMPLES))
        for key in found[0]:
            self.assert_covers([each[key] for each in found], TRUTHS[key](old, new))

    @parameterized.named_parameters(
        ("accuracy", lambda rng, n: rng.random(n) < 0.9, lambda mean: mean, 0.9),
        ("loss", lambda rng, n: rng.exponential(size=n), lambda mean: mean, 1.0),
        ("root_mean_square", lambda rng, n: rng.normal(size=n) ** 2, np.sqrt, 1.0),
    )
    def test_metrics(self, draw, finish, truth):
        rng, sizes, found = np.random.default_rng(0), [13] * 15 + [5], []
        for _ in range(DRAWS):
            running = np.cumsum(draw(rng, EXAMPLES)) / np.arange(1, EXAMPLES + 1)
            found.append(
                figures.of_running(np.float32(finish(running))[np.cumsum(sizes) - 1], sizes)
            )
        self.assert_covers(found, truth)

    def test_one_large_value_leaves_the_interval_of_use(self):
        draws = np.append(np.random.default_rng(0).uniform(0, 1e-3, 50), 2.0)
        self.assertBetween(figures.around(draws.mean(), draws)[1], 0.1, 0.5)


if __name__ == "__main__":
    tf.test.main()
