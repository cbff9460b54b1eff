import itertools

import numpy as np
import scipy.spatial
import scipy.special
import scipy.stats
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
from tests import catalogue, kit
from tests.properties import shared, snapshot

# A refit reads ops, so tf_keras is tried where its ops differ: fused norms, tensordot and einsum.
IN_TF_KERAS = "residual", "transformer_class", "channels_first", "time_distributed"
CASES = [(name, name, "keras") for name in catalogue.MODELS]
CASES += [(f"{name}_tf_keras", name, "tf_keras") for name in IN_TF_KERAS]


def _chances(rows):
    are_chances = rows.min() >= 0 and np.allclose(rows.sum(1), 1, atol=1e-3)
    return rows if are_chances else scipy.special.softmax(rows, 1)


def _cosines(a, b):
    return 1 - scipy.spatial.distance.cdist(a, b, "cosine")


def _neighbours(a, b, examples):
    vectors = (each.reshape(examples, -1, each.shape[-1]).mean(1) for each in (a, b))
    nearest = (np.argsort(9 * np.eye(examples) - _cosines(v, v))[:, :10] for v in vectors)
    return np.mean([len(set(i) & set(j)) / 10 for i, j in zip(*nearest, strict=True)])


RECOMPUTED = {
    "agreement": lambda a, b, _: np.mean(a.argmax(1) == b.argmax(1)),
    "kl": lambda a, b, _: scipy.stats.entropy(_chances(a), _chances(b), axis=1).mean(),
    "r2": lambda a, b, _: np.mean(1 - np.square(a - b).mean(0) / a.var(0)),
    "spearman": lambda a, b, _: scipy.stats.spearmanr(a, b).statistic,
    "cosine": lambda a, b, _: np.mean((a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(1))),
    "neighbours": _neighbours,
}


class CatalogueTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(CASES)
    def test_data_brings_the_outputs_closer(self, name, library):
        model = shared(name, library)[0]
        # The errors are heavy-tailed, so a few examples could hide a gain of some percent.
        before, fresh = snapshot(model), kit.inputs_for(model, 1024, seed=1)
        data = kit.inputs_for(model, 128)
        pruner = mt.Pruner(model, data=data, validation_data=fresh, verbose=False)
        result = pruner.prune(0.8)
        if result.structure.ranks:  # Otherwise it is the cut of channels alone.
            self.check_no_worse(result.fidelity, pruner.prune(0.8, factor=False).fidelity)
        plain = mt.prune(model, structure=result.structure)
        self.assertEqual(snapshot(model), before)
        self.assertEqual(result.cost_after, kit.count_flops(result.model))
        outputs = [tf.nest.flatten(kit.infer(e, fresh)) for e in (model, result.model, plain.model)]
        old, *new = (np.hstack(list(map(np.ravel, each))) for each in outputs)
        refitted, sliced = (np.linalg.norm(each - old) for each in new)
        self.assertLess(refitted, 0.99 * sliced)
        if name == "always_training":  # Its outputs depend on what else is in the batch.
            batches = [batch.tensors()[0] for batch in result.judge.batches]
            outputs = [
                [np.vstack([kit.infer(m, x) for x in batches])] for m in (model, result.model)
            ]
        self.check_figures(result.fidelity, *outputs[:2])

    def check_no_worse(self, fidelity, other):
        for key, figure in fidelity.items():
            if key.endswith("kl"):
                self.assertLessEqual(figure.interval[0], other[key], key)
            else:
                self.assertGreaterEqual(figure.interval[1], other[key], key)

    def check_figures(self, fidelity, old, new):
        self.assertNotEmpty(fidelity)
        by_output = itertools.groupby(fidelity, lambda key: key.rpartition("_")[0])
        for (_, keys), *pair in zip(by_output, old, new, strict=True):
            a, b = (np.float64(each).reshape(-1, each.shape[-1]) for each in pair)
            # After a ReLU many vectors are equally near, or have no direction.
            has_ties = not (a.all() and b.all())
            for key in (k for k in keys if not (has_ties and k.endswith(("cosine", "neighbours")))):
                figure = fidelity[key]
                expected = RECOMPUTED[key.rpartition("_")[2]](a, b, len(pair[0]))
                self.assertAllClose(figure, expected, atol=3e-3, rtol=3e-3, msg=key)
                self.assertEqual(figure.examples, len(pair[0]))


if __name__ == "__main__":
    tf.test.main()
