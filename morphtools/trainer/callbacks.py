"""Shows Keras callbacks one run, although its model is replaced on the way."""

import contextlib
import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from morphtools.errors import MorphtoolsError, first_line
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model
from morphtools.trainer import step_hooks
from morphtools.trainer.loop import Logs, for_keras

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_TEST_HOOKS = ("on_test_begin", "on_test_end", "on_test_batch_begin", "on_test_batch_end")
# What the stock callbacks remember of the best epoch.
_RECORDS = ("best", "wait")


def check(callbacks: object, model: Model) -> None:
    """Raises unless these are callbacks that a run on this model can serve."""
    kinds = libraries.of(model).LIBRARY.callbacks
    for each in callbacks if isinstance(callbacks, list | tuple) else [None]:
        if not isinstance(each, kinds.Callback):
            raise MorphtoolsError(
                f"callbacks must be a list of {libraries.of(model).TITLE} callbacks, as the model "
                f"is of that library. Found {each or callbacks!r}."
            )
        if isinstance(each, kinds.BackupAndRestore):
            raise MorphtoolsError(
                "BackupAndRestore cannot restore a model whose widths change. Pass checkpoint_dir "
                "in its place."
            )


def set_the_rate(callbacks: Sequence[Any], model: Model) -> bool:
    """Returns whether one of them is Keras's for setting the learning rate."""
    kinds = libraries.of(model).LIBRARY.callbacks
    setters = kinds.LearningRateScheduler, kinds.ReduceLROnPlateau
    return any(isinstance(each, setters) for each in callbacks)


class Callbacks(contextlib.ExitStack):
    """The callbacks of one run. Use it as a context manager.

    Args:
        first_final_epoch: The first that ends with the final model. No earlier one can be the best.

    Attributes:
        all: Keras's list of them.
        watch_batches: Whether one of them acts between training batches.
        watch_tests: Whether one of them acts within validation.
    """

    def __init__(
        self, given: Sequence[Any], model: Model, epochs: int, steps: int, first_final_epoch: int
    ) -> None:
        super().__init__()
        self._kinds = kinds = libraries.of(model).LIBRARY.callbacks
        self._given, self._first_final_epoch = given, first_final_epoch
        watchers = kinds.EarlyStopping, kinds.ModelCheckpoint, kinds.ReduceLROnPlateau
        self._used = [e for e in given if isinstance(e, watchers) and e.model is not None]
        # Last, as Keras's history is, so that it has what the others add to the logs.
        self._logs: dict[str, Any] = {}
        last = kinds.LambdaCallback(on_epoch_end=lambda _, logs: self._logs.update(logs))
        self.all = kinds.CallbackList([*given, last], verbose=0, epochs=epochs, steps=steps)
        self.watch_batches, self.watch_tests = map(self._have, (_BATCH_HOOKS, _TEST_HOOKS))
        self._model: Any = None
        self._fresh: list[tuple[Any, dict[str, Any]]] = []

    @property
    def want_to_stop(self) -> bool:
        """Whether one of them has set the model's `stop_training`."""
        return bool(self._model.stop_training)

    def show(self, model: Model) -> None:
        """Hands them the model in training. The first one starts their run."""
        is_first, self._model = self._model is None, model
        model.stop_training = False
        self.all.set_model(model)
        if is_first:
            self._begin()
        elif self._given:
            for callback, records in self._fresh:
                vars(callback).update(records)
            for name in ("set_weights", "load_weights"):
                self.enter_context(step_hooks.replaced(model, name, self._restore))

    def end_epoch(self, epoch: int, logs: Logs) -> Logs:
        """Shows them an epoch's logs, and returns those with the numbers that they added."""
        self._logs.clear()
        self.all.on_epoch_end(epoch, for_keras(logs))
        added = {k: float(v) for k, v in self._logs.items() if isinstance(v, numbers.Real)}
        return logs | added

    def _begin(self) -> None:
        for each in self._used:
            _forget_best(each)
        for each in self._given:
            if isinstance(each, self._kinds.EarlyStopping):
                self.callback(setattr, each, "start_from_epoch", each.start_from_epoch)
                each.start_from_epoch = max(each.start_from_epoch, self._first_final_epoch)
        self.all.on_train_begin()
        for each in self._given:
            if isinstance(each, self._kinds.ModelCheckpoint | self._kinds.ReduceLROnPlateau):
                self._fresh.append((each, {k: v for k, v in vars(each).items() if k in _RECORDS}))

    def _restore(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        weights = self._model.get_weights()
        try:
            return method(*args, **kwargs)
        except ValueError as error:
            type(self._model).set_weights(self._model, weights)
            warnings.warn(
                "A callback tried to restore weights that do not fit the smaller model, as those "
                f"from before the cut do not. The model keeps its own. {first_line(error)}",
                stacklevel=3,
            )
            return None

    def _have(self, hooks: Sequence[str]) -> bool:
        stock = self._kinds.Callback
        return any(
            getattr(getattr(each, name), "__func__", None) is not getattr(stock, name)
            for each in self._given
            for name in hooks
            # It has a hook for batches, which does nothing then.
            if not (type(each) is self._kinds.ModelCheckpoint and each.save_freq == "epoch")
        )


def _forget_best(callback: Any) -> None:
    """Keras keeps it from an earlier `fit`, where a larger model may have set it out of reach."""
    is_better = getattr(callback, "monitor_op", None)
    if is_better is not None:
        callback.best = math.inf if is_better(-1e9, 1e9) else -math.inf
