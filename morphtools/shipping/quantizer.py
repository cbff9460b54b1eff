"""Chooses how to quantize a file, by running each way."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from morphtools.errors import MorphtoolsError
from morphtools.runtimes import stopwatch
from morphtools.shipping.file_kind import Arrays, FileKind, Recipe, Session

# Says how near a file is to ruin, which starts at 1.
Harm = Callable[[Session], float]

# A layer that does more harm than this by itself stays in float.
_LAYER_HARM = 0.05
# Up to this a file is left as it is, and speed decides between the two ways.
_FILE_HARM = 0.1
# Times, and sizes, that are closer than these factors count as equal.
_FASTER, _SMALLER = 1.1, 1.25
_MOST_TRIALS = 32


class Choice(NamedTuple):
    """A recipe, its file, and that file in its runtime."""

    recipe: Recipe
    content: bytes
    session: Session
    harm: float


class Quantizer:
    """Tries recipes on one model.

    Args:
        batch: Inputs to time on.
    """

    def __init__(self, kind: FileKind, harm: Harm, batch: Arrays, say: Callable[[str], None]):
        self._kind, self._harm, self._batch, self._say = kind, harm, batch, say

    def choose(self, is_for_time: bool = False) -> Choice:
        """Returns the faster way, unless it does harm that the other does not.

        Args:
            is_for_time: Whether the model is to be cut for speed. Int8 activations then win a tie,
                since scaling each product's input takes as long once the product is thin.
        """
        weights = self.spare(Recipe(activations=False))
        # LiteRT's converter leaves small kernels in float under weights alone.
        is_float = not self._kind.layers(activations=False)
        try:
            both = self._try(Recipe(activations=True))
            # With layers in float it would only be slower.
            is_worse = both.harm > max(_FILE_HARM, weights.harm)
            if is_worse and not is_float and self._speed(both, weights) < _FASTER:
                return weights
            both = self._mend(both)
        except MorphtoolsError:  # The runtime lacks one of its ops in int8.
            return weights
        faithful = min(weights, both, key=lambda each: each.harm)
        if is_float or _SMALLER * len(both.content) < len(weights.content):
            fast = both
        elif 1 / _FASTER < (speed := self._speed(both, weights)) < _FASTER:
            fast = both if is_for_time else faithful
        else:
            fast = both if speed > 1 else weights
        return fast if fast.harm <= max(_FILE_HARM, _FASTER * faithful.harm) else faithful

    def spare(self, recipe: Recipe) -> Choice:
        """Adds to a recipe's float layers those that quantizing would ruin."""
        return self._mend(self._try(recipe))

    def _mend(self, start: Choice) -> Choice:
        """Quantizes half of the layers at a time, and halves again wherever that does harm."""
        if start.harm <= _FILE_HARM:
            return start
        recipe = start.recipe
        self._say(f"Looking for layers that {recipe} would ruin.")
        layers = self._kind.layers(recipe.activations)
        suspects = [[each for each in layers if each not in recipe.float_layers]]
        ruined, trials = list[str](), 0
        while suspects:
            group = suspects.pop(0)
            if len(group) <= 1 or trials >= _MOST_TRIALS:
                ruined += group
                continue
            for half in (group[: len(group) // 2], group[len(group) // 2 :]):
                trials += 1
                if (
                    self._try(_with(recipe, [e for e in layers if e not in half])).harm
                    > _LAYER_HARM
                ):
                    suspects.append(half)
        if not ruined:
            return start
        mended = self._try(_with(recipe, [each for each in layers if each in ruined]))
        return mended if mended.harm < start.harm else start

    def _try(self, recipe: Recipe) -> Choice:
        session = self._kind.open(content := self._kind.content(recipe))
        return Choice(recipe, content, session, self._harm(session))

    def _speed(self, first: Choice, second: Choice) -> float:
        """Returns how many times faster the first is."""
        calls = [each.session.repeat(self._batch) for each in (first, second)]
        times = stopwatch.side_by_side(calls, first.session.clock)
        return float(times[1] / times[0])


def _with(recipe: Recipe, layers: Sequence[str]) -> Recipe:
    return recipe._replace(float_layers=tuple(dict.fromkeys([*recipe.float_layers, *layers])))
