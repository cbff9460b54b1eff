"""Takes the training step out of a real `shrink` call."""

import contextlib
from unittest import mock

import tensorflow as tf

import morphtools as mt
from morphtools.training.run import Run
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

    def record(run, loop, until):
        train(run, loop, until)
        loops.append((loop, int(loop.model.optimizer.iterations.numpy())))

    with mock.patch.object(Run, "train", record):
        yield loops


@contextlib.contextmanager
def stopped_after(steps):
    take, left = Run._take_steps, steps

    def take_steps(run, loop, count):
        nonlocal left
        if (left := left - count) < 0:
            raise KeyboardInterrupt
        take(run, loop, count)

    with mock.patch.object(Run, "_take_steps", take_steps), contextlib.suppress(KeyboardInterrupt):
        yield
