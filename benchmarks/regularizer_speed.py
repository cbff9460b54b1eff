"""Measures what the regularizer costs to attach and to run. Each ratio is taken side by side."""

import gc
import statistics
import time
import tracemalloc
import warnings

import keras
import numpy as np
import tensorflow as tf

import morphtools as mt
from morphtools.v1.network_regularizers import flop_regularizer
from tests.v1 import slim_models


def timed(function, *arguments):
    gc.collect()
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def typical(function, repeats):
    """Returns the median seconds of a call, after two to warm up."""
    seconds = []
    for _ in range(repeats + 2):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[2:])


def attach_v1(output):
    regularizer = flop_regularizer.GammaFlopsRegularizer([output.op], gamma_threshold=0.1)
    return regularizer.get_regularization_term(), regularizer.get_cost()


def slim_attach():
    print("\nGammaFlopsRegularizer on tf-slim: constructor, term and cost. Median of 5.")
    for name in ("resnet_v1_50", "inception_v3"):
        builds, attaches = [], []
        for _ in range(5):
            with tf.Graph().as_default() as graph:
                seconds, (_, output) = timed(slim_models.MODELS[name])
                builds.append(seconds)
                before = len(graph.get_operations())
                seconds, (term, _) = timed(attach_v1, output)
                attaches.append(seconds)
                added = len(graph.get_operations()) - before
        with graph.as_default(), tf.compat.v1.Session() as session:
            gammas = [v for v in tf.compat.v1.global_variables() if v.op.name.endswith("gamma")]
            gradients = [each for each in tf.gradients(term, gammas) if each is not None]
            slim_models.fill_variables(session)
            run = typical(session.make_callable([term, *gradients]), 200)
        build, attach = statistics.median(builds), statistics.median(attaches)
        print(
            f"  {name}: {added} ops added, attach {1e3 * attach:.0f} ms / build "
            f"{1e3 * build:.0f} ms = {attach / build:.3f}, value and gradient {1e3 * run:.2f} ms"
        )


def step_share():
    print(
        "\nKeras ResNet50, 224x224, batch 8: the term with its gradient, against a training step."
    )
    model = keras.applications.ResNet50(weights=None)
    regularizer = mt.Regularizer(model)
    weights = [each.value for each in model.trainable_weights]
    gammas = [each.value for each in model.trainable_weights if each.name == "gamma"]
    x, y = tf.random.uniform([8, 224, 224, 3]), tf.range(8)
    optimizer = keras.optimizers.SGD(1e-6)
    optimizer.build(model.trainable_weights)

    def step():
        with tf.GradientTape() as tape:
            loss = keras.losses.SparseCategoricalCrossentropy()(y, model(x, training=True))
        optimizer.apply(tape.gradient(loss, weights), model.trainable_weights)
        return loss

    def penalty():
        with tf.GradientTape() as tape:
            term = regularizer.term()
        return term, tape.gradient(term, gammas)

    # Timed by itself, because it is far smaller than the noise between two steps.
    for jit_compile in (False, True):
        train, penalize = (tf.function(f, jit_compile=jit_compile) for f in (step, penalty))
        whole = typical(lambda train=train: train().numpy(), 3)
        part = typical(lambda penalize=penalize: penalize()[0].numpy(), 200)
        print(
            f"  {'with' if jit_compile else 'without'} XLA: {1e3 * part:.2f} ms / "
            f"{1e3 * whole:.0f} ms = {part / whole:.3%}"
        )


def trace(model):
    spec = tf.TensorSpec((1, *model.input_shape[1:]))
    return tf.function(lambda x: model(x), autograph=False).get_concrete_function(spec)


def attach(model):
    regularizer = mt.Regularizer(model)
    regularizer.attach(1e-9)
    return regularizer


def attach_against_tracing():
    print("\nRegularizer(model).attach, its own trace included, against one trace. Median of 3.")
    for build in (keras.applications.DenseNet201, keras.applications.NASNetLarge):
        model = build(weights=None)
        pairs = [(timed(attach, model)[0], timed(trace, model)[0]) for _ in range(3)]
        ours, tracing = np.median(pairs, axis=0)
        print(f"  {build.__name__}: {ours:.2f} s / {tracing:.2f} s = {ours / tracing:.2f}")


def scaling():
    print(
        "\nThe analysis of a traced chain of convs with batch norms, for each layer. Median of 3."
    )
    for depth in (100, 300, 1000):
        layers = [
            layer
            for _ in range(depth)
            for layer in (keras.layers.Conv2D(32, 1), keras.layers.BatchNormalization())
        ]

        def forward(x, layers=layers):
            for layer in layers:
                x = layer(x)
            return x

        traced = tf.function(forward, autograph=False).get_concrete_function(
            tf.TensorSpec([1, 4, 4, 32])
        )
        seconds = statistics.median(timed(mt.Regularizer, traced)[0] for _ in range(3))
        tracemalloc.start()
        mt.Regularizer(traced)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"  {depth} layers: {1e3 * seconds / depth:.2f} ms, {peak / depth / 1e3:.1f} kB")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "`layer.apply` is deprecated")
    for benchmark in (slim_attach, attach_against_tracing, scaling, step_share):
        benchmark()
