"""A KerasHub model under the JAX backend, in a process of its own."""

from absl.testing import absltest

from tests.cli.running import python

SCRIPT = """
import keras, numpy as np
from keras_hub import models
import morphtools as mt

keras.utils.set_random_seed(0)
ids = np.random.default_rng(0).integers(1, 50, (64, 8)).astype("int32")
text = {"token_ids": ids, "padding_mask": np.ones_like(ids)}
backbone = models.GPT2Backbone(50, 1, 4, 16, 32, max_sequence_length=8)
model = models.GPT2CausalLM(backbone, preprocessor=None)
small = mt.prune(model, 0.7, data=text, verbose=False).model
assert type(small) is type(model) and small.count_params() < model.count_params()

small.compile(sampler="greedy")
prompt = {"token_ids": ids[:2], "padding_mask": np.arange(8) < np.full((2, 1), 3)}
written = np.asarray(small.generate(prompt, stop_token_ids=None)["token_ids"])
whole = {"token_ids": written, "padding_mask": np.ones_like(written)}
logits = small.predict_on_batch(whole)
np.testing.assert_array_equal(logits.argmax(-1)[:, 2:-1], written[:, 3:])

small.save("small.keras")
np.testing.assert_allclose(mt.load("small.keras").predict_on_batch(whole), logits, atol=1e-5)

result = mt.shrink(model, (text, np.roll(ids, -1, 1)), 0.7, 2, verbose=False)
assert type(result.model) is type(model) and result.model.count_params() < model.count_params()
assert result.history[1]["loss"] < result.history[0]["loss"]
print(keras.backend.backend())
"""


class JaxTest(absltest.TestCase):
    def test_it_is_pruned_generates_saves_loads_and_shrinks(self):
        settings = {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
        done = python("-c", SCRIPT, cwd=self.create_tempdir(), **settings)
        self.assertEqual((done.returncode, done.stdout.split()[-1:]), (0, ["jax"]), done.stderr)


if __name__ == "__main__":
    absltest.main()
