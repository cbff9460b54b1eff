"""One trace of a model, with all that has been measured on it."""

import dataclasses
import functools

from morphtools._util.progress_bar import ProgressBar
from morphtools.calibration import calibration
from morphtools.calibration.data_ranking import DataRanking
from morphtools.cutting.uniform import Uniform
from morphtools.data.examples import Examples
from morphtools.factoring import candidates, rank_harms
from morphtools.factoring.candidates import Candidate
from morphtools.factoring.statistics import Statistics
from morphtools.selection.analysis import Analysis
from morphtools.selection.ranking import Coverage, Ranking


@dataclasses.dataclass(frozen=True)
class Subject:
    """Serves any cost and any number of cuts.

    Attributes:
        base: An analysis by the weights, whose network and costs are shared.
        coverage: What the data ranks, or None if the weights do.
        factors: Whether layers may be factored.
    """

    base: Analysis
    coverage: Coverage | None
    examples: Examples | None
    bar: ProgressBar
    factors: bool = False

    def analysis(self, cost: str, may_be_empty: bool = False) -> Analysis:
        """Returns the analysis under a cost. It runs the data only when asked for its scores."""
        ranking: Ranking = self.base.ranking
        if self.coverage is not None:
            ranking = DataRanking(self.coverage, lambda: self.calibration.harms)
        return self.base.variant(ranking, cost, may_be_empty)

    @functools.cached_property
    def uniform(self) -> Uniform:
        """The cuts that the model's config can describe."""
        return Uniform(self.analysis(self.base.cost_name))

    @functools.cached_property
    def calibration(self) -> calibration.Calibration:
        """The measurements on `examples`."""
        assert self.examples is not None
        analysis = self.analysis(self.base.cost_name, may_be_empty=True)
        ranks, watchers = self.coverage is not None, {c.key: s for c, s in self.statistics.items()}
        found = calibration.measure(analysis, self.examples, ranks, self.bar, watchers)
        rank_harms.observe(list(watchers.values()), found)
        return found

    @functools.cached_property
    def candidates(self) -> list[Candidate]:
        """The layers that may be factored."""
        return candidates.find(self.base) if self.factors else []

    @functools.cached_property
    def statistics(self) -> dict[Candidate, Statistics]:
        """Of each of those. `calibration` fills them in."""
        return {each: Statistics(each) for each in self.candidates}

    @functools.cached_property
    def rank_harms(self) -> rank_harms.Harms:
        """What each rank of each of those would lose."""
        measured = self.calibration
        with self.bar.phase("Ranking the splits") as step:
            return rank_harms.measure(list(self.statistics.values()), measured, step)
