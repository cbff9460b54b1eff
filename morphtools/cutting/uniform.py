"""Cuts a KerasHub model so that a config of its own class describes the result.

Which numbers of the config are widths is found by building it with each one changed.
"""

import contextlib
import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools.channels.channel_map import size_at
from morphtools.errors import BudgetError, MorphtoolsError, abridge, amount, first_line
from morphtools.frontend.made_up_inputs import noise
from morphtools.keras_compat import keras_hub_layers, libraries
from morphtools.keras_compat.protocols import Model
from morphtools.selection import masks
from morphtools.selection.analysis import Analysis
from morphtools.selection.budgets import Limit
from morphtools.selection.selector import Selector
from morphtools.surgery import record

# The key of a number in the backbone's config, and its positions in any lists there.
_Place = tuple[Any, ...]
_Shapes = list[tuple[int, ...]]
# The steps in which a wide layer shrinks, before the last of the budget is used up.
_STEPS = 128


@dataclasses.dataclass(frozen=True)
class _Knob:
    """Numbers of the config that scale some groups of channels with them, in `levels` steps."""

    places: tuple[_Place, ...]
    groups: tuple[int, ...]
    levels: int


def check(model: Model, has_aim: bool) -> None:
    """Raises unless a model has a config to edit, and there is a budget or a largest drop."""
    if not has_aim:
        raise MorphtoolsError("uniform=True needs a budget or max_drop.")
    backbone = keras_hub_layers.backbone_of(model)
    if backbone is None:
        raise MorphtoolsError(
            f"uniform=True makes a plain KerasHub preset, and {model.name!r} is neither a task nor "
            "a backbone of KerasHub. Leave uniform out."
        )
    if record.KEY in model.get_config() or record.KEY in backbone.get_config():
        raise MorphtoolsError(
            f"{model.name!r} has been cut unevenly before, so no config describes it. Pass the "
            "original with uniform=True."
        )


class Uniform:
    """The widths that one model's config can express."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._model = analysis, analysis.graph.model
        self._backbone = backbone = keras_hub_layers.backbone_of(self._model)
        self._config = _with_plain_lists(backbone.get_config())
        self._shapes = [tuple(each.shape) for each in backbone.weights]
        axes = {id(weight.variable): each for weight, each in analysis.channels.weights.items()}
        self._axes = [axes.get(id(libraries.unwrapped(each)), {}) for each in backbone.weights]
        self._probing: Callable[[], Any] = libraries.of(backbone).COPYING.without_values
        if self._shapes_of({}) is None:  # Some classes need values as they are built.
            self._probing = contextlib.nullcontext
        self._built: dict[tuple[tuple[_Place, ...], Fraction], bool] = {}
        self._knobs = self._find_knobs()
        if not self._knobs:
            raise MorphtoolsError(
                f"No number in the config of {self._model.name!r} narrows only channels that can "
                f"go, so it has no uniform cut. Leave uniform out.{analysis.describe_frozen()}"
            )

    def choose(self, selector: Selector, limits: Sequence[Limit]) -> np.ndarray:
        """Returns the mask that stays."""
        analysis, sizes = self._analysis, self._analysis.channels.sizes
        allowed = [self._allowed(knob, selector) for knob in self._knobs]
        while True:
            counts, is_sound = self._counts(allowed, limits), True
            for knob, levels in zip(self._knobs, allowed, strict=True):
                level = int(counts[knob.groups[0]] * knob.levels // sizes[knob.groups[0]])
                if not self._builds(knob, level):  # As below a least width.
                    levels[:], is_sound = [each for each in levels if each > level], False
            if is_sound:
                scores = analysis.scores()
                return masks.best(analysis, scores, np.ones(len(scores), bool), counts)

    def _counts(self, allowed: Sequence[Sequence[int]], limits: Sequence[Limit]) -> np.ndarray:
        """The knob that harms least for its saving turns first."""
        analysis, sizes = self._analysis, self._analysis.channels.sizes

        def counts(at: Sequence[int]) -> np.ndarray:
            found = sizes.copy()
            for knob, levels, index in zip(self._knobs, allowed, at, strict=True):
                groups = list(knob.groups)
                found[groups] = sizes[groups] * levels[index] // knob.levels
            return found

        def excess(at: Sequence[int]) -> float:
            return sum(max(-limit.room(counts(at)), 0) for limit in limits)

        def moved(at: list[int], knob: int, by: int) -> list[int]:
            index = min(max(at[knob] + by, 0), len(allowed[knob]) - 1)
            return [*at[:knob], index, *at[knob + 1 :]]

        def spent(at: Sequence[int]) -> float:
            return -sum(limit.room(counts(at)) for limit in limits)

        if excess(lowest := [0] * len(allowed)):
            raise self._unreachable(counts(lowest), limits)
        scores, at = analysis.scores(), [len(each) - 1 for each in allowed]
        harms = [self._harms(knob, scores) for knob in self._knobs]

        def price(knob: int) -> float:
            after = moved(at, knob, -math.ceil(len(allowed[knob]) / _STEPS))
            levels = allowed[knob]
            harm = harms[knob][levels[after[knob]]] - harms[knob][levels[at[knob]]]
            return harm / max(spent(at) - spent(after), 1e-12)

        while excess(at):
            knob = min((k for k, index in enumerate(at) if index), key=price)
            at = moved(at, knob, -math.ceil(len(allowed[knob]) / _STEPS))
        for knob in sorted(range(len(at)), key=lambda each: len(allowed[each])):
            while (wider := moved(at, knob, 1)) != at and not excess(wider):
                at = wider
        return counts(at)

    def plain(self, cut: Model, keep: np.ndarray) -> Model:
        """Builds the config of a cut, gives it the cut's weights, and proves it by its outputs."""
        channels, changes = self._analysis.channels, dict[_Place, int]()
        counts = channels.counts(keep)
        for knob in self._knobs:
            share = Fraction(int(counts[knob.groups[0]]), int(channels.sizes[knob.groups[0]]))
            changes |= self._scaled(knob.places, share)
        inputs = noise(self._analysis.graph, 2, seed=1)
        try:
            model = keras_hub_layers.with_backbone(self._model, self._build(changes))
            model.set_weights(cut.get_weights())
            outputs = (keras.tree.flatten(each(inputs, training=False)) for each in (model, cut))
            for new, old in zip(*outputs, strict=True):
                new, old = (tf.cast(each, tf.float32).numpy() for each in (new, old))
                if not np.allclose(new, old, rtol=0, atol=1e-3 * np.abs(old).max() + 1e-6):
                    raise ValueError("its outputs differ")
        except (TypeError, ValueError) as error:
            named = abridge(f"{place[0]}={value}" for place, value in changes.items())
            raise MorphtoolsError(
                f"The config of {cut.name!r} with {named} does not describe its cut: "
                f"{first_line(error)}. Leave uniform out."
            ) from error
        if libraries.is_compiled(cut):
            model.compile(**libraries.of(cut).compile_arguments(cut) or {})
        for old, new in zip(cut.weights, model.weights, strict=True):
            new.trainable = old.trainable
        return model

    def _find_knobs(self) -> list[_Knob]:
        knobs, rest = list[_Knob](), list[_Place]()
        for place in _places(self._config, ()):
            knob, changes_shapes = self._knob((place,))
            knobs += [knob] if knob else []
            rest += [place] if changes_shapes and not knob else []
        # As with the heads of queries and those of keys, which go together.
        pairs = itertools.combinations((each for each in rest if len(each) == 1), 2)
        knobs += filter(None, (self._knob(pair)[0] for pair in pairs))
        taken, distinct = set[int](), []
        for knob in knobs:
            if taken.isdisjoint(knob.groups):
                taken.update(knob.groups)
                distinct.append(knob)
        return distinct

    def _knob(self, places: tuple[_Place, ...]) -> tuple[_Knob | None, bool]:
        """Returns the knob if these numbers are one, and whether they may be part of one."""
        common = math.gcd(*(record.value_at(self._config, list(each)) for each in places))
        if common < 2:
            return None, False
        share = Fraction(1, 2) if common % 2 == 0 else Fraction(common - 1, common)
        if (shapes := self._shapes_of(self._scaled(places, share))) is None:
            return None, True
        if shapes == self._shapes or list(map(len, shapes)) != list(map(len, self._shapes)):
            return None, False
        channels, touched = self._analysis.channels, set[int]()
        for axes, old, new in zip(self._axes, self._shapes, shapes, strict=True):
            touched.update(*(axis.groups for at, axis in axes.items() if old[at] != new[at]))
        free = touched & set(self._analysis.prunable)
        groups = np.flatnonzero(np.isin(channels.families, channels.families[list(free)]))
        knob = _Knob(places, tuple(groups.tolist()), math.gcd(common, *channels.sizes[groups]))
        if self._expected(knob, share) != shapes:
            return None, True
        # A class may round its widths, as to multiples of 8.
        while knob.levels > 1 and not self._builds(knob, knob.levels - 1):
            knob = dataclasses.replace(knob, levels=0 if knob.levels % 2 else knob.levels // 2)
        return knob if knob.levels > 1 else None, True

    def _builds(self, knob: _Knob, level: int) -> bool:
        """Returns whether the config at one level gives the shapes that the cut would."""
        share = Fraction(level, knob.levels)
        if (key := (knob.places, share)) not in self._built and share < 1:
            shapes = self._shapes_of(self._scaled(knob.places, share))
            self._built[key] = shapes == self._expected(knob, share)
        return self._built.get(key, True)

    def _expected(self, knob: _Knob, share: Fraction) -> _Shapes:
        counts, groups = self._analysis.channels.sizes, list(knob.groups)
        counts[groups] = counts[groups] * share.numerator // share.denominator
        return [
            tuple(size_at(axes.get(at, size), counts) for at, size in enumerate(shape))
            for axes, shape in zip(self._axes, self._shapes, strict=True)
        ]

    def _scaled(self, places: Sequence[_Place], share: Fraction) -> dict[_Place, int]:
        return {each: int(record.value_at(self._config, list(each)) * share) for each in places}

    def _shapes_of(self, changes: Mapping[_Place, int]) -> _Shapes | None:
        try:
            with self._probing():
                return [tuple(each.shape) for each in self._build(changes).weights]
        except Exception:  # A class may refuse a config in any way.
            return None

    def _build(self, changes: Mapping[_Place, int]) -> Model:
        config = _with_plain_lists(self._config)
        for (*path, last), value in changes.items():
            record.value_at(config, path)[last] = value
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return type(self._backbone).from_config(config)

    def _allowed(self, knob: _Knob, selector: Selector) -> list[int]:
        """Returns the levels that `round_to`, `min_width` and the runtime's steps allow."""
        sizes, groups, found = self._analysis.channels.sizes, list(knob.groups), []
        for level in range(1, knob.levels):
            counts = sizes.copy()
            counts[groups] = sizes[groups] * level // knob.levels
            found += [level] * bool((selector.widths.round_up(counts, sizes) == counts).all())
        return [*found, knob.levels]

    def _harms(self, knob: _Knob, scores: np.ndarray) -> np.ndarray:
        """Returns the harm of each level."""
        channels, total = self._analysis.channels, np.zeros(knob.levels + 1)
        for group in knob.groups:
            each = np.sort(scores[channels.span(group)]).astype(float)
            if not self._analysis.ranking.compares_across_layers:
                each = each**2 / (np.sum(each**2) or 1)
            total += np.append(0, np.cumsum(each))[:: len(each) // knob.levels][::-1]
        return total

    def _unreachable(self, counts: np.ndarray, limits: Sequence[Limit]) -> BudgetError:
        limit = min(limits, key=lambda each: each.room(counts))
        lowest, unit = limit.cost(counts), self._analysis.costs.kinds[limit.name].unit
        names = dict.fromkeys(place[0] for knob in self._knobs for place in knob.places)
        return BudgetError(
            f"With uniform=True only {abridge(names)} can change, and the lowest cost possible is "
            f"{amount(lowest)} {unit}, or {math.ceil(lowest / limit.full * 1e4) / 1e4:g} of the "
            f"model's. The budget is {amount(limit.budget)}. Raise it, or leave uniform out.",
            budget=limit.budget,
            lowest=lowest,
        )


def _with_plain_lists(config: Any) -> Any:
    """Copies a config, whose lists may be the model's own."""
    if isinstance(config, Mapping):
        return {key: _with_plain_lists(value) for key, value in config.items()}
    return list(map(_with_plain_lists, config)) if isinstance(config, list) else config


def _places(config: Any, path: _Place) -> Iterator[_Place]:
    if type(config) is int:
        yield path
    elif isinstance(config, list) or (isinstance(config, dict) and not path):
        for key, value in config.items() if isinstance(config, dict) else enumerate(config):
            yield from _places(value, (*path, key))
