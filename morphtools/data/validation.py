"""Evaluates models on labelled data, as `evaluate` does."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools._util import figures, tf_errors
from morphtools._util.figures import Figure
from morphtools.data import arrays, contents, datasets, examples, feed, model_inputs, sources
from morphtools.data.arrays import ArraySource
from morphtools.data.feed import VALIDATION
from morphtools.data.sources import DataSource
from morphtools.data.value_checks import ValueChecks, blocks
from morphtools.errors import MorphtoolsError, cause_of
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest

# An interval comes from the spread between batches, so few examples make small ones.
_BATCH_SIZE, _FEWEST_BATCHES = 32, 16
_MISLABELLED_BATCHES = 32


@dataclasses.dataclass(frozen=True)
class Validation:
    """Labelled batches, and their source, which has to live for as long as they are read."""

    batches: tf.data.Dataset
    source: DataSource

    @classmethod
    def of(cls, source: DataSource) -> "Validation":
        """Arrays are shuffled: sorted ones would make the batches differ more than chance does."""
        size = _BATCH_SIZE
        if isinstance(source, ArraySource):
            source = source.select(np.random.default_rng(0).permutation(source.count))
            size = min(size, -(-source.count // _FEWEST_BATCHES))
        return cls(datasets.for_validation(source, size), source)

    def evaluate(self, model: Model) -> dict[str, Figure]:
        """Returns a copy's loss and metrics. One with a value for each class is averaged."""
        running: list[dict[str, float]] = []
        callback = libraries.of(model).LIBRARY.callbacks.Callback()
        callback.on_test_batch_end = lambda _, logs: running.append(_means(logs))
        steps = model.steps_per_execution
        try:
            with tf_errors.data_errors():
                model.steps_per_execution, model.test_function = 1, None
                found = model.evaluate(
                    self.batches, verbose=0, callbacks=[callback], return_dict=True
                )
                sizes = self._sizes
        except MorphtoolsError:
            raise
        except (TypeError, ValueError, tf.errors.OpError) as error:
            raise MorphtoolsError(
                f"Model {model.name!r} cannot be evaluated on validation_data, which must be "
                f"(x, y) or a batched dataset of such pairs: {cause_of(error)}"
            ) from error
        finally:
            model.steps_per_execution, model.test_function = steps, None
            model.reset_metrics()
        sizes = sizes if len(sizes) == len(running) else np.resize(sizes, len(running)).tolist()
        return {
            name: figures.of_running(
                [*(logs.get(name, np.nan) for logs in running[:-1]), value], sizes
            )
            for name, value in _means(found).items()
        }

    def half(self, which: int) -> "Validation":
        """Returns the examples of `examples.in_half`, which are the same in any order."""
        if isinstance(source := self.source, ArraySource):
            keys = contents.reading((x for x, *_ in next(contents.passes(source))), False)[0]
            return self.of(source.select(np.flatnonzero(examples.in_half(keys, which))))

        def part(*parts: Nest) -> Nest:
            mask = examples.in_half(contents.keys(parts[0]), which)
            return keras.utils.pack_x_y_sample_weight(
                *tf.nest.map_structure(lambda a: a[mask], parts)
            )

        halved = self.batches.map(part)
        return Validation(halved.filter(lambda *p: tf.shape(tf.nest.flatten(p)[0])[0] > 0), source)

    def mislabelled(self) -> "Validation | None":
        """Returns some batches in which each example has another's label, if there are labels."""
        if not isinstance(spec := self.batches.element_spec, tuple) or len(spec) < 2:
            return None

        def mixed(x: Nest, *rest: Nest) -> Nest:
            return x, *tf.nest.map_structure(lambda each: tf.roll(each, 1, 0), rest)

        return Validation(self.batches.take(_MISLABELLED_BATCHES).map(mixed), self.source)

    @functools.cached_property
    def _sizes(self) -> list[int]:
        if isinstance(self.source, ArraySource) and self.source.count:
            size = datasets.size_of(datasets.first_element(self.batches, VALIDATION))
            starts = range(0, self.source.count, size)[: int(self.batches.cardinality())]
            return [min(size, self.source.count - start) for start in starts]
        return list(map(datasets.size_of, datasets.each_batch(self.batches)))


def source_of(model: Model, data: object) -> tuple[DataSource, bool]:
    """Reads `validation_data`, and says whether it has labels."""
    is_endless = isinstance(data, tf.data.Dataset) and (
        data.cardinality() == tf.data.INFINITE_CARDINALITY
    )
    if is_endless or isinstance(data, Iterator):
        raise MorphtoolsError(
            "validation_data is read several times, to its end. Pass arrays, a PyDataset or "
            "a dataset that does not repeat."
        )
    with tf_errors.data_errors():
        count = examples.input_count(model, data)
        source = sources.read(data, VALIDATION, count)
        if isinstance(source, ArraySource):
            parts: Any = source.parts
        else:
            parts = datasets.first_element(datasets.for_validation(source, 1), VALIDATION)
        inputs = keras.tree.flatten(arrays.as_parts(parts, VALIDATION, count, as_predict=True))
    has_labels = len(keras.tree.flatten(parts)) > len(inputs)
    if isinstance(source, ArraySource) and not has_labels and len(parts) > 1:
        source = ArraySource((parts,))
    return source, has_labels


def read(model: Model, source: DataSource) -> Validation:
    """Checks a source for a copy of a model, whose metrics it may reset."""
    with tf_errors.data_errors():
        is_direct = not model_inputs.preprocessor(model) and not libraries.is_own(
            model, "test_step"
        )
        if isinstance(source, ArraySource) and is_direct:
            ValueChecks(model, None, VALIDATION).check_batches(blocks(source.parts[:1]))
        return Validation.of(feed.with_fitting_labels(model, source, VALIDATION))


def check_compiled(model: Model) -> None:
    """Raises unless a model can be evaluated."""
    if not libraries.is_compiled(model):
        raise MorphtoolsError(
            f"The labels of validation_data are for the model's loss and metrics, and "
            f"{model.name!r} is not compiled. Call model.compile(loss=..., metrics=...) first, or "
            "leave the labels out."
        )


def _means(logs: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(np.mean(value)) for name, value in logs.items()}
