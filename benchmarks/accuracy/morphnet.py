"""MorphNet's procedure: learn widths at a fixed strength, scale them to the budget, and retrain."""

import json
import math

import numpy as np
import tensorflow.compat.v1 as tf
import tf_slim as slim

from benchmarks.accuracy import setting
from configs import fashion_mnist
from morphtools._util import files
from morphtools.v1.network_regularizers import flop_regularizer

_STRUCTURE_EPOCHS = 2
_MOST_RUNS = 6
# A structure this near to the budget ends the search, since scaling it does the rest.
_NEAR = 1.15


def run(net: str, budget: float, seed: int, learning_rate: float = 0.01) -> setting.Outcome:
    """Searches for a strength under seed 0, and uses that one for every seed."""
    tried = _search(budget)
    level = min(tried, key=lambda each: abs(math.log(tried[each] / budget)))
    epochs = setting.TOTAL_EPOCHS - _STRUCTURE_EPOCHS
    model = setting.from_scratch(net, _widths(level, seed), budget, epochs, seed, learning_rate)
    return setting.outcome_of(model, strength_times_cost=level, search_runs=len(tried))


def _search(budget: float) -> dict[float, float]:
    """Returns the share of the FLOPs that each strength left: by threes, and then by bisection."""
    full, tried, level = setting.flops(fashion_mnist.resnet()), {}, 1.0
    while len(tried) < _MOST_RUNS:
        tried[level] = setting.flops(fashion_mnist.resnet(_widths(level, 0))) / full
        if 1 / _NEAR <= tried[level] / budget <= _NEAR:
            break
        weak = max((each for each in tried if tried[each] > budget), default=None)
        strong = min((each for each in tried if tried[each] < budget), default=None)
        if weak and strong:
            level = round(math.sqrt(weak * strong), 3)
        else:
            level = round(level * 3 if weak else level / 3, 3)
    return tried


def _widths(level: float, seed: int) -> dict[str, int]:
    path = setting.CACHE / f"morphnet-{level}-{seed}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_json(path, _learn_widths(level, seed))
    return json.loads(path.read_text())


def _learn_widths(level: float, seed: int) -> dict[str, int]:
    """Trains the full net at a strength of `level` over its cost, and counts what stays alive."""
    x, y = setting.data()[0]
    size, rng = fashion_mnist.BATCH_SIZE, np.random.default_rng(seed)
    threads = tf.ConfigProto(
        intra_op_parallelism_threads=tf.config.threading.get_intra_op_parallelism_threads(),
        inter_op_parallelism_threads=tf.config.threading.get_inter_op_parallelism_threads(),
    )
    with tf.Graph().as_default() as graph, tf.Session(config=threads) as session:
        tf.set_random_seed(seed)
        images, labels = tf.placeholder("float32", [size, 28, 28, 1]), tf.placeholder("int32")
        logits = _resnet(images)
        regularizer = flop_regularizer.GammaFlopsRegularizer([logits.op], gamma_threshold=0.01)
        strength = level / setting.flops(fashion_mnist.resnet())
        loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
        loss += strength * regularizer.get_regularization_term()
        count, per_epoch = tf.train.get_or_create_global_step(), len(x) // size
        rate = tf.train.cosine_decay(0.01, count, _STRUCTURE_EPOCHS * per_epoch)
        step = tf.train.AdamOptimizer(rate).minimize(loss, count)
        manager = regularizer.op_regularizer_manager
        alive = {
            name: manager.get_regularizer(graph.get_operation_by_name(f"{name}/Conv2D"))
            for name in fashion_mnist.RESNET
        }
        session.run(tf.global_variables_initializer())
        for _ in range(_STRUCTURE_EPOCHS):
            for rows in rng.permutation(len(x))[: per_epoch * size].reshape(-1, size):
                session.run(step, {images: x[rows], labels: y[rows]})
        return {name: max(1, int(each.alive_vector.eval().sum())) for name, each in alive.items()}


def _resnet(images: tf.Tensor) -> tf.Tensor:
    widths = fashion_mnist.RESNET
    norm = {"scale": True, "fused": True}
    with slim.arg_scope([slim.conv2d], normalizer_fn=slim.batch_norm, normalizer_params=norm):
        x = slim.conv2d(images, widths["stem"], 3, 2, scope="stem")
        for block, stride in [(1, 1), (2, 2), (3, 2)]:
            width = widths[f"a{block}"]
            y = slim.conv2d(x, width, 3, stride, scope=f"a{block}")
            y = slim.conv2d(y, width, 3, activation_fn=None, scope=f"b{block}")
            if stride > 1:
                x = slim.conv2d(x, width, 1, stride, activation_fn=None, scope=f"shortcut{block}")
            x = tf.nn.relu(x + y)
    return slim.fully_connected(tf.reduce_mean(x, [1, 2]), 10, activation_fn=None, scope="logits")
