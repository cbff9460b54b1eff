import collections
import gc
import importlib.util
import itertools
import os

from absl import flags

# Test files share a process under pytest, so the CPU is split before any of them runs.
from tests import devices  # noqa: F401

# absltest.main would parse the flags that create_tempdir reads.
flags.FLAGS.mark_as_parsed()

# KerasHub needs an older Keras, so `make test-hub` runs these in an environment of their own.
collect_ignore = [] if importlib.util.find_spec("keras_hub") else ["hub"]
# A process has one backend, so `make test-jax` runs these.
collect_ignore += [] if os.environ.get("KERAS_BACKEND") == "jax" else ["on_jax"]

# With --quick, each parameterized test of these files runs one case in so many. The catalogue has
# more properties than that, so every model is still used in each library.
STRIDES = {
    **dict.fromkeys(["catalogue", "catalogue_tf_keras", "evaluate"], 4),
    **dict.fromkeys(["check", "checkpoints", "optimizer_state", "distributed", "hard_models"], 3),
    **dict.fromkeys(["larq", "load", "method", "profile", "prune", "reference"], 3),
    **dict.fromkeys(["scores_and_costs", "selector", "shrink", "watchdog"], 3),
}
QUICK = ("test_bad", "test_mistakes")
# Each takes minutes, and has a smaller relative: in installs.py and in checkpoints_test.py.
NOT_QUICK = (
    "test_demo_meets_its_budget_and_keeps_its_accuracy",
    "test_run_killed_at_five_points_ends_as_an_unbroken_one",
)
TESTS_RUN, GC_THRESHOLDS = itertools.count(), (20_000, 10, 100)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run a sample of the slow tests")


def pytest_collection_modifyitems(config, items):
    # tf.test.TestCase has a method of this name, which is not a test.
    items[:] = [item for item in items if item.name != "test_session"]
    if config.getoption("--quick"):
        left_out = set(unsampled(items))
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    gc.set_threshold(*GC_THRESHOLDS)


def pytest_runtest_setup():
    # Full collections would otherwise walk TensorFlow's modules and all it leaks, again and again.
    if next(TESTS_RUN) % 20 == 0:
        gc.collect()
        gc.freeze()


def unsampled(items):
    cases = collections.defaultdict(list)
    for item in items:
        method = getattr(item.cls, item.name)
        cases[item.path, item.cls, getattr(method, "__wrapped__", method)].append(item)
    # Each test starts one case further on than the one before it.
    starts = collections.Counter()
    for (path, _, _), found in cases.items():
        stride = min(STRIDES.get(path.stem.removesuffix("_test"), 1), len(found))
        if found[0].name in NOT_QUICK:
            yield from found
        elif stride > 1 and not found[0].name.startswith(QUICK):
            starts[path] += 1
            yield from (item for at, item in enumerate(found) if (at + starts[path]) % stride)
