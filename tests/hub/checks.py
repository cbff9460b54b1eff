"""What must hold for a KerasHub model after a cut."""

import os
import tempfile

import keras
import numpy as np
import tensorflow as tf

import morphtools as mt
from tests import zeroing
from tests.hub import families


def assert_same(found, expected):
    for a, b in zip(*map(keras.tree.flatten, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * max(1e-3, np.abs(b).max()))


def cut_and_check(name):
    """Cuts a family's net to 60% of its FLOPs, and checks it as its owner would."""
    model, x, shape = families.build(name)
    before = model(x)
    result = mt.prune(model, 0.6, input_shape=shape)
    small = result.model
    assert_same(model(x), before)
    assert type(small) is type(model)
    assert 2 * mt.profile(small, input_shape=shape).macs == result.cost_after
    assert result.cost_after <= 0.6 * result.cost_before
    with tempfile.TemporaryDirectory() as folder:
        small.save(path := os.path.join(folder, "small.keras"))
        again = mt.load(path)
    assert type(again) is type(model)
    assert_same(again(x), small(x))
    if hasattr(small, "generate"):
        check_generate(again)
    check_trains(small, x)
    return result


def check_generate(model):
    ids, mask = families.IDS.copy(), np.arange(8) < np.array([[3], [3]])
    model.compile(sampler="greedy")
    prompt = {"token_ids": ids * mask, "padding_mask": mask}
    written = model.generate(prompt, stop_token_ids=None)["token_ids"]
    for position in range(3, 8):
        logits = model({"token_ids": ids, "padding_mask": np.ones_like(ids)})
        ids[:, position] = np.argmax(logits[:, position - 1], -1)
    np.testing.assert_array_equal(written, ids)


def check_trains(model, x):
    weights = model.trainable_weights
    before = [each.numpy() for each in weights]
    with tf.GradientTape() as tape:
        outputs = keras.tree.flatten(model(x, training=True))
        loss = sum(tf.reduce_mean(tf.square(each - 1)) for each in outputs)
    keras.optimizers.SGD(0.1).apply(tape.gradient(loss, weights), weights)
    assert all(np.isfinite(each.numpy()).all() for each in weights)
    assert sum((a.numpy() != b).any() for a, b in zip(weights, before, strict=True)) > 2


def check_zeroed_channels_leave(name):
    model, x, shape = families.build(name)
    left = zeroing.zero_a_third(model, shape)
    result = mt.prune(model, score="group_lasso", threshold=0, input_shape=shape)
    assert result.cost_after <= left < result.cost_before
    assert_same(result.model(x), model(x))
