"""The data of `shrink`, as JAX's `fit` takes it and as the child reads it."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from morphtools.data import arrays, contents, datasets, examples, feed, model_inputs
from morphtools.data.arrays import ArraySource
from morphtools.data.feed import TRAIN, VALIDATION
from morphtools.data.fitting import Fitting
from morphtools.errors import MorphtoolsError, check_count
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.on_jax import streams
from morphtools.shrinking import one_shot

_BATCH_SIZE, _SAMPLED_BATCHES = 64, 50


class TrainingData:
    """Checks the data before the cut, and uses none of it up.

    Attributes:
        steps: In an epoch.
        for_fit: The arguments of `fit` that concern the data.
        judged: The validation data, for the child.
    """

    def __init__(
        self,
        model: Model,
        train: Any,
        validation: Any,
        batch_size: int | None,
        steps: int | None,
        fitting: Fitting,
    ) -> None:
        for name, count in (("batch_size", batch_size), ("steps_per_epoch", steps)):
            check_count(name, 1 if count is None else count)
        self._model, self.fitting, self._size = model, fitting, batch_size or _BATCH_SIZE
        self.is_validated_on_train = validation is train
        given = {TRAIN: train} | ({} if validation is None else {VALIDATION: validation})
        found = {k: v if streams.is_stream(v) else self._arrays(v, k) for k, v in given.items()}
        found = feed.with_options(found, fitting)
        self._train, self._held = found[TRAIN], list[Nest]()
        self.for_fit: dict[str, Any] = {"class_weight": fitting.class_weight}
        self.for_fit["shuffle"] = fitting.shuffle
        self.for_fit["validation_freq"] = fitting.validation_freq
        if isinstance(self._train, ArraySource):
            first = self._take_arrays(self._train, steps)
        else:
            first = self._take_stream(self._train, steps)
        if first[1] is None and getattr(model, "loss", None) is not None:
            raise MorphtoolsError(
                "Under the JAX backend shrink needs labels, and train has none. Pass (x, y), or "
                "use morphtools.prune(model, budget, data=x), which needs none."
            )
        self.is_weighted = first[2] is not None or bool(fitting.class_weight)
        self.judged = self._take_validation(found[VALIDATION]) if VALIDATION in found else None
        if len(found) == 2 and all(isinstance(each, ArraySource) for each in found.values()):
            keys = map(contents.inputs_of, (found[VALIDATION], found[TRAIN]))
            self.is_validated_on_train = contents.overlap(*keys)

    def examples(self) -> Any:
        """Returns what the child is to rank and refit on."""
        if not isinstance(source := self._train, ArraySource):
            return streams.Served(iter(self._held) if streams.is_endless(source) else source)
        most = one_shot.example_count(source.parts[0])
        rows = np.sort(np.random.default_rng(0).permutation(source.count)[:most])
        return (_read(source.parts[0], rows),)

    def sample(self) -> tuple[Iterator[Nest], int]:
        """Returns endless inputs as the model is called with them, and how many differ."""
        if isinstance(source := self._train, ArraySource):
            size = min(self._size, source.count)
            count = min(_SAMPLED_BATCHES, source.count // size)
            order = np.random.default_rng(0).permutation(source.count)[: count * size]
            found = [_read(source.parts[0], rows) for rows in order.reshape(count, size)]
        else:
            found = [datasets.unpacked(each)[0] for each in self._held]
        if preprocess := model_inputs.preprocessor(self._model):
            found = [datasets.unpacked(preprocess(x))[0] for x in found]
        return itertools.cycle(keras.tree.map_structure(np.asarray, found)), len(found)

    def _arrays(self, data: Any, argument: str) -> Any:
        parts = arrays.as_parts(data, argument, examples.input_count(self._model, None))
        if not (source := ArraySource(parts)).count:
            raise arrays.empty(argument)
        return feed.with_fitting_labels(self._model, source, argument)

    def _take_arrays(self, source: ArraySource, steps: int | None) -> datasets.Batch:
        devices = _data_replicas()
        if self._size % devices:
            raise MorphtoolsError(
                f"A batch of {self._size} does not split evenly over {devices} devices. Choose a "
                "batch_size that does."
            )
        # The last batch has to split over the devices too.
        count = source.count // devices * devices
        x, y, weights = datasets.unpacked(_read(source.parts, slice(count)))
        self.steps = steps or math.ceil(count / self._size)
        self.for_fit |= {"x": x, "y": y, "sample_weight": weights, "batch_size": self._size}
        self.for_fit["steps_per_epoch"] = steps
        return x, y, weights

    def _take_stream(self, source: Any, steps: int | None) -> datasets.Batch:
        if (count := steps or streams.length_of(source)) is None:
            raise MorphtoolsError("The length of train is unknown. Pass steps_per_epoch.")
        # A generator's batches are held until they are trained on. Others are from all over a pass.
        stride = 1 if streams.is_endless(source) else max(count // _SAMPLED_BATCHES, 1)
        batches = streams.batches_of(source)
        self._held = list(itertools.islice(batches, 0, stride * _SAMPLED_BATCHES, stride))
        if not self._held:
            raise arrays.empty(TRAIN)
        if isinstance(source, Iterator):
            source = (each for each in itertools.chain(self._held, batches))
        self.steps = count
        self.for_fit |= {"x": _fittable(source), "steps_per_epoch": steps or _steps(source, count)}
        self.for_fit["shuffle"] &= isinstance(source, keras.utils.PyDataset)
        return datasets.unpacked(self._held[0])

    def _take_validation(self, source: Any) -> Any:
        steps = self.fitting.validation_steps
        if isinstance(source, ArraySource):
            count = min(source.count, steps * self._size if steps else source.count)
            devices = _data_replicas()
            fitted = _read(source.parts, slice(count // devices * devices))
            self.for_fit |= {"validation_data": fitted, "validation_batch_size": self._size}
            return _read(source.parts, slice(count))
        if steps is None and streams.is_endless(source):
            raise MorphtoolsError(f"The length of {VALIDATION} is unknown. Pass validation_steps.")
        if isinstance(source, Iterator):
            source = _Held(list(itertools.islice(source, steps)))
        steps = steps or _steps(source, streams.length_of(source))
        self.for_fit |= {"validation_data": _fittable(source), "validation_steps": steps}
        return streams.Served(source, steps)


class _Held(keras.utils.PyDataset):
    def __init__(self, batches: list[Nest]) -> None:
        super().__init__()
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> Nest:
        return self._batches[index]


def _is_native(source: Any) -> bool:
    return isinstance(source, keras.utils.PyDataset | Iterator) or hasattr(source, "element_spec")


def _fittable(source: Any) -> Any:
    """Keras takes only the loaders that it knows, and any as a generator."""
    if _is_native(source):
        return source
    passes = itertools.chain.from_iterable(itertools.repeat(source))
    return (tuple(each) if isinstance(each, list) else each for each in passes)


def _steps(source: Any, length: int | None) -> int | None:
    return None if _is_native(source) else length


def _read(parts: Nest, rows: np.ndarray | slice) -> Nest:
    return keras.tree.map_structure(lambda each: each[rows], parts)


def _data_replicas() -> int:
    if (distribution := keras.distribution.distribution()) is None:
        return 1
    mesh = distribution.device_mesh
    return int(mesh.shape[mesh.axis_names.index(distribution.batch_dim_name)])
