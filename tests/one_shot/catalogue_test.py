import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
from tests import catalogue, kit
from tests.properties import snapshot

# A refit reads ops, so tf_keras is tried where its ops differ: fused norms, tensordot and einsum.
IN_TF_KERAS = "residual", "transformer_class", "channels_first", "time_distributed"
CASES = [(name, name, "keras") for name in catalogue.MODELS]
CASES += [(f"{name}_tf_keras", name, "tf_keras") for name in IN_TF_KERAS]


class CatalogueTest(parameterized.TestCase, tf.test.TestCase):
    @parameterized.named_parameters(CASES)
    def test_data_brings_the_outputs_closer(self, name, library):
        model = catalogue.build(name, library=library)
        # The errors are heavy-tailed, so a few examples could hide a gain of some percent.
        before, fresh = snapshot(model), kit.inputs_for(model, 1024, seed=1)
        result = mt.prune(model, 0.8, data=kit.inputs_for(model, 128), verbose=False)
        plain = mt.prune(model, structure=result.structure)
        self.assertEqual(snapshot(model), before)
        self.assertEqual(result.cost_after, kit.count_flops(result.model))
        old, *new = (
            np.hstack([np.ravel(y) for y in tf.nest.flatten(kit.infer(each, fresh))])
            for each in (model, result.model, plain.model)
        )
        refitted, sliced = (np.linalg.norm(each - old) for each in new)
        self.assertLessEqual(refitted, sliced + 1e-5 * np.linalg.norm(old))


if __name__ == "__main__":
    tf.test.main()
