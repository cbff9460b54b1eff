import gc

from absl import flags

# Test files share a process under pytest, so the CPU is split before any of them runs.
from tests import devices  # noqa: F401

# absltest.main would parse the flags that create_tempdir reads.
flags.FLAGS.mark_as_parsed()


def pytest_collection_modifyitems(items):
    # tf.test.TestCase has a method of this name, which is not a test.
    items[:] = [item for item in items if item.name != "test_session"]
    # Full collections would otherwise walk all of TensorFlow's modules, again and again.
    gc.freeze()
