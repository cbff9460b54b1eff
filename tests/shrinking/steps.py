"""Takes the training step out of a real `shrink` call."""

import contextlib
from unittest import mock

import tensorflow as tf

import morphtools as mt
from morphtools.trainer.run import Run
from tests import kit


def before_the_cut(model, cost="flops", **options):
    """Returns the loop with its ramp, one batch, and the run that would feed it."""
    x = tf.constant(kit.inputs_for(model, 8))
    # Labels that the model gets right make it a teacher, whose part the step then has too.
    batch = x, model(x)
    with (
        mock.patch.object(Run, "train", autospec=True, side_effect=KeyboardInterrupt) as train,
        contextlib.suppress(KeyboardInterrupt),
    ):
        mt.shrink(model, batch, 1.0, cost=cost, verbose=False, **options)
    run, loop = train.call_args.args
    return loop, batch, run


@contextlib.contextmanager
def recorded_loops():
    """Yields a list that fills with each loop of a run, and its optimizer's steps at its end."""
    loops, train = [], Run.train

    def record(run, loop, **options):
        train(run, loop, **options)
        loops.append((loop, int(loop.model.optimizer.iterations.numpy())))

    with mock.patch.object(Run, "train", record):
        yield loops


def before_steps(action):
    """Calls `action(step, count, loop)` whenever a run is about to take `count` steps."""
    train = Run.train

    def watched(run, loop, **options):
        take = loop.take_steps

        def take_steps(batches, count, *rest):
            action(run.state.step, count, loop)
            take(batches, count, *rest)

        with mock.patch.object(loop, "take_steps", take_steps):
            train(run, loop, **options)

    return mock.patch.object(Run, "train", watched)


@contextlib.contextmanager
def stopped_after(steps):
    def count_down(step, count, loop):
        nonlocal steps
        if (steps := steps - count) < 0:
            raise KeyboardInterrupt

    with before_steps(count_down), contextlib.suppress(KeyboardInterrupt):
        yield
