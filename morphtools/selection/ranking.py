"""What every way of ranking channels offers."""

from collections.abc import Mapping, Set
from typing import NamedTuple, Protocol

import numpy as np


class Coverage(NamedTuple):
    """The groups that a ranking can score.

    Attributes:
        needs: What a channel must have to get a score, such as "batch-norm gamma".
        remedy: What to do about a model in which no channel has that.
        unreliable: Groups in which a score of zero would not mean an unused channel, and why.
    """

    groups: Set[int]
    needs: str
    remedy: str = ""
    unreliable: Mapping[int, str] = {}


class Ranking(Protocol):
    """Scores each channel of one network. The lowest go first.

    Attributes:
        name: What results and reports call it.
        threshold: A channel is dead when its score is not above this.
        compares_across_layers: Whether a score is the harm of removing the channel, on one scale
            for all layers. If not, scores count only against others of their layer.
        needs_data: Whether it has no scores until examples have been run.
    """

    name: str
    threshold: float
    compares_across_layers: bool
    needs_data: bool

    @property
    def coverage(self) -> Coverage: ...

    def scores(self) -> np.ndarray:
        """Returns each channel's score now. Those outside `coverage` mean nothing."""
