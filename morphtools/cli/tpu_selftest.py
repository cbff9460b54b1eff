"""Runs `tpu selftest`: a small `shrink` on the devices, resumed once, and compared with the CPU."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import os
import platform
import tempfile
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import morphtools
from morphtools._util import files
from morphtools.errors import MorphtoolsError, cause_of
from morphtools.report.result import Result

FORMAT, VERSION = "morphtools.tpu_selftest", 1

_PACKAGES = ("tensorflow-tpu", "libtpu", "cloud-tpu-client")
_EPOCHS, _STEPS, _EXAMPLES, _SHAPE, _WIDTH = 3, 4, 8, (8, 8, 3), 16
# Shares of the largest output. A TPU multiplies in bfloat16, which keeps under three digits.
_SAME_DEVICES, _OTHER_DEVICES = 1e-3, 5e-2
_HOST = "/job:localhost/replica:0/task:0/device:CPU:0"


@dataclasses.dataclass(frozen=True)
class Stage:
    """One stage. Its `verdict` is "passed", "failed" or "skipped"."""

    name: str
    verdict: str
    detail: str

    def __str__(self) -> str:
        return f"{self.name:<8} {self.verdict:<8} {self.detail}"


def versions() -> dict[str, str]:
    """Returns what a bug report needs to know of this installation."""
    found = {
        "morphtools": morphtools.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
    }
    for name in _PACKAGES:
        installed = (each.version for each in importlib.metadata.distributions(name=name))
        found[name] = next(installed, "not installed")
    return found


def to_dict(done: list[Stage]) -> dict[str, Any]:
    """Returns what `morphtools tpu selftest --json` prints."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "ok": all(stage.verdict == "passed" for stage in done),
        "versions": versions(),
        "stages": [dataclasses.asdict(stage) for stage in done],
    }


def stages(
    connect: Callable[[], tf.distribute.Strategy], checkpoint_dir: str | os.PathLike[str] | None
) -> Iterator[Stage]:
    """Yields each stage as it ends. Checkpoints go to a new folder, which is then removed."""
    parent = os.fspath(checkpoint_dir or tempfile.gettempdir())
    files.check_writable(parent)
    trial = _Trial(connect, os.path.join(parent, f"morphtools-selftest-{uuid.uuid4().hex}"))
    blocker = None
    for step in (trial.connect, trial.shrink, trial.resume, trial.compare):
        name = step.__name__
        if blocker:
            yield Stage(name, "skipped", f"It needs {blocker}.")
            continue
        try:
            stage = Stage(name, "passed", step())
        except MorphtoolsError as error:
            stage = Stage(name, "failed", str(error))
        except Exception as error:  # Whatever an untried device raises belongs in the report.
            stage = Stage(name, "failed", f"{type(error).__name__}: {cause_of(error)}")
        if stage.verdict == "failed" and name in ("connect", "shrink"):
            blocker = name
        yield stage


class _Trial:
    """Each stage returns what it saw, or raises."""

    def __init__(self, connect: Callable[[], tf.distribute.Strategy], folder: str) -> None:
        self._connect, self._folder = connect, folder

    def connect(self) -> str:
        self._strategy = strategy = self._connect()
        first = strategy.extended.worker_devices[0]
        replicas = strategy.num_replicas_in_sync
        return f"{type(strategy).__name__}, replicas: {replicas}, the first on {first}."

    def shrink(self) -> str:
        self._unbroken = result = self._run(self._strategy.scope)
        first, last = (result.history[epoch]["loss"] for epoch in (0, -1))
        share = result.cost_after / result.cost_before
        seen = f"{share:.0%} of the FLOPs left, loss from {first:.4g} to {last:.4g}."
        if share > 0.5 or not last < first:
            raise MorphtoolsError(f"Expected half the FLOPs and a falling loss. Found {seen}")
        return f"{_EPOCHS * _STEPS} steps, {seen}"

    def resume(self) -> str:
        run = functools.partial(self._run, self._strategy.scope, self._folder)
        epochs: list[int] = []

        def spoil(epoch: int, logs: Any) -> None:
            if epoch == 1:
                weight = spoiler.model.weights[-1]
                weight.assign(np.full(weight.shape, np.nan, np.float32))

        spoiler = keras.callbacks.LambdaCallback(on_epoch_begin=spoil)
        note = keras.callbacks.LambdaCallback(on_epoch_begin=lambda at, logs: epochs.append(at))
        try:
            try:
                run(spoiler)
            except MorphtoolsError as error:
                stop = str(error)
            else:
                raise MorphtoolsError("A run with NaN among its weights did not stop.")
            resumed = run(note)
        finally:
            with contextlib.suppress(tf.errors.OpError):
                tf.io.gfile.rmtree(self._folder)
        if 0 in epochs:
            raise MorphtoolsError(f"The run started anew. Its first part had ended with: {stop}")
        return self._difference(resumed, "the unbroken run's", _SAME_DEVICES)

    def compare(self) -> str:
        with tf.device(_HOST):
            on_cpu = self._run(contextlib.nullcontext)
        return self._difference(on_cpu, "the CPU's", _OTHER_DEVICES)

    @functools.cached_property
    def _batch(self) -> tuple[np.ndarray, np.ndarray]:
        # Replicas see the same images, so that their batch statistics are those of one CPU, and
        # other labels, so that their gradients must be summed.
        rng, replicas = np.random.default_rng(0), self._strategy.num_replicas_in_sync
        images = np.tile(rng.normal(size=(_EXAMPLES, *_SHAPE)), (replicas, 1, 1, 1))
        labels = rng.normal(1, 1, size=(len(images), 4))
        return images.astype(np.float32), labels.astype(np.float32)

    def _run(
        self,
        scope: Callable[[], Any],
        checkpoint_dir: str | None = None,
        *callbacks: keras.callbacks.Callback,
    ) -> Result:
        """Shrinks a new model."""
        once = tf.data.Dataset.from_tensors(self._batch)
        with scope():
            model = _model()
        return morphtools.shrink(
            model,
            once.repeat(),
            0.5,
            _EPOCHS,
            once,
            distill=False,
            optimizer=keras.optimizers.SGD(0.1),
            steps_per_epoch=_STEPS,
            callbacks=list(callbacks),
            checkpoint_dir=checkpoint_dir,
            verbose=False,
        )

    def _difference(self, other: Result, whose: str, most: float) -> str:
        if dict(other.structure) != dict(self._unbroken.structure):
            raise MorphtoolsError(
                f"The widths differ from {whose}: {dict(other.structure)} and "
                f"{dict(self._unbroken.structure)}."
            )
        with tf.device(_HOST):
            found, expected = (
                np.asarray(each.model(self._batch[0][:_EXAMPLES], training=False))
                for each in (other, self._unbroken)
            )
        gap = np.abs(found - expected).max() / np.abs(expected).max()
        seen = f"The outputs differ from {whose} by {gap:.1e}, relative. The limit is {most:.0e}."
        if not gap <= most:
            raise MorphtoolsError(seen)
        return seen


def _model() -> keras.Model:
    # Half of the channels are nearly dead, so that rounding cannot change which ones go.
    gamma = keras.initializers.Constant(np.resize([1.0, 1e-3], _WIDTH))
    first, second = (keras.initializers.GlorotUniform(seed) for seed in (1, 2))
    layers = [
        keras.Input(_SHAPE),
        keras.layers.Conv2D(_WIDTH, 3, use_bias=False, kernel_initializer=first, name="conv"),
        keras.layers.BatchNormalization(gamma_initializer=gamma),
        keras.layers.ReLU(),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(4, kernel_initializer=second, name="out"),
    ]
    model = keras.Sequential(layers)
    model.compile("sgd", "mse")
    return model
