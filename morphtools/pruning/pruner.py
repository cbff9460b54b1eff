"""Analyses and measures a model once, and cuts it to any number of budgets."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from morphtools._util import devices, files, gc_pause
from morphtools._util.progress_bar import ProgressBar
from morphtools.calibration.data_ranking import DataRanking
from morphtools.channels.propagation import map_channels
from morphtools.channels.structure import Structure
from morphtools.cutting import choosing, cut, dead_channels, factored, uniform
from morphtools.cutting.cut import Choice, Cut
from morphtools.cutting.subject import Subject
from morphtools.data.examples import Examples
from morphtools.errors import MorphtoolsError, RebuildError
from morphtools.frontend import dispatch, keras_adapter
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.frontend.made_up_inputs import noise
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model
from morphtools.options import Options, parse_options
from morphtools.pruning import drop_search, harm
from morphtools.pruning.appraisal import Appraiser
from morphtools.pruning.evidence import Evidence
from morphtools.pruning.for_file import ForFile, Wanted, inner
from morphtools.report import cpu_latency, page
from morphtools.report.result import Result
from morphtools.selection.analysis import Analysis, Costs, by_weights
from morphtools.selection.ranking import Coverage
from morphtools.selection.scores import SCORES
from morphtools.selection.selector import Selector
from morphtools.selection.target import Budget, Target
from morphtools.shipping.export import Shipment
from morphtools.shipping.packer import Packer
from morphtools.surgery import gate_edits, holds, obstacles, optimizer_state, proof
from morphtools.surgery.planning import Shapes
from morphtools.trainer import weight_guard

Path = str | os.PathLike[str]

_ATTEMPTS = 4


class _Key(NamedTuple):
    """Whether the data ranks the channels, whether layers may be split, and the examples' id."""

    by_data: bool
    factors: bool
    examples: int


class Pruner:
    """Measures a model once, and then cuts it to any number of budgets.

    The arguments are those of `prune`. Nothing is read or run before the first cut. If the model's
    weights have changed since the last one, it is measured anew.
    """

    def __init__(
        self,
        model: Model,
        cost: str = "flops",
        score: str | None = None,
        round_to: int = 1,
        *,
        data: Any = None,
        validation_data: Any = None,
        metric: str | None = None,
        quantize: str | None = None,
        file_format: str | None = None,
        uniform: bool = False,
        min_width: int = 1,
        factor: bool = True,
        structure: Structure | Path | None = None,
        threshold: float | None = None,
        input_shape: Any = None,
        log_dir: Path | None = None,
        verbose: bool = True,
        **options: Any,
    ) -> None:
        self._model, self._evidence = model, Evidence(model, data, validation_data)
        self._target = Target(None, cost, round_to, min_width, factor)
        is_default = score == DataRanking.name and score not in SCORES and data is not None
        self._score, self._threshold = None if is_default else score, threshold
        self._metric, self._structure, self._log_dir = metric, structure, log_dir
        self._input_shape, self._given_options = input_shape, options
        self._options, self._bar = Options(verbose=verbose), ProgressBar(verbose)
        self._digest: str | None = None
        self._appraiser = Appraiser(model, self._evidence)
        self._subjects: dict[_Key, Subject] = {}
        self._searches_fidelity = False
        self._wanted, self._is_uniform = Wanted(quantize, file_format), uniform
        # By the id of the examples that they calibrate on.
        self._packers: dict[int, Packer] = {}
        self._files: dict[int, ForFile] = {}
        # The channels of the last cut that was begun.
        self._tried: np.ndarray | None = None

    @classmethod
    def of(
        cls, analysis: Analysis, data: Examples, score: str | None, factors: bool, verbose: bool
    ) -> "Pruner":
        """Returns a pruner for a model that has been analysed by its weights, as in `shrink`."""
        pruner = cls(analysis.graph.model, score=score, data=data, verbose=verbose)
        coverage, pruner._options = None if score else analysis.ranking.coverage, analysis.options
        key = _Key(not score, factors and not score, id(data))
        pruner._subjects[key] = Subject(analysis, coverage, data, pruner._bar, key.factors)
        return pruner

    def prune(
        self,
        budget: Budget | None = None,
        *,
        max_drop: float | None = None,
        metric: str | None = None,
        round_to: int | None = None,
        min_width: int | None = None,
        factor: bool | None = None,
        structure: Structure | Path | None = None,
        log_dir: Path | None = None,
    ) -> Result:
        """Returns a new, smaller copy of the model, as `morphtools.prune` would.

        The arguments after `max_drop` take the place of the pruner's own, for this call.
        """
        target = Target(
            budget,
            self._target.cost,
            self._target.round_to if round_to is None else round_to,
            self._target.min_width if min_width is None else min_width,
            self._target.factor if factor is None else factor,
        )
        structure = _checked(self._structure if structure is None else structure, target)
        has_size = budget is not None or structure is not None
        evidence = self._evidence
        drop_search.check(max_drop, metric, evidence.has_data or evidence.has_validation, has_size)
        if self._is_uniform:
            uniform.check(self._model, budget is not None or max_drop is not None)
        self._prepare(target, log_dir := log_dir or self._log_dir)
        with (
            devices.memory_errors(),
            devices.full_precision(),
            weight_guard.unchanged(self._model if evidence.has_validation else None),
        ):
            if max_drop is None:
                done = self._to_size(target, structure)
            else:
                done = self._within(target, max_drop, metric or self._metric)
        if libraries.is_compiled(self._model):
            optimizer_state.hand_over(done.choice.analysis.graph.model, done.surgery)
        if self._is_uniform and not done.choice.keep.all():
            plain = self._subjects[self._key(self._ranks_by_data, target)].uniform.plain
            done = done.with_result(model=plain(done.result.model, done.choice.keep))
        if done.result.shipment and done.result.shipment.note:
            self._bar.say(done.result.shipment.note)
        for message in done.result.warnings:
            warnings.warn(message, stacklevel=3)
        if log_dir is not None:
            _write_report(os.path.expanduser(log_dir), done)
        return done.result

    def _to_size(self, target: Target, structure: Structure | None) -> Cut:
        self._searches_fidelity = False
        self._appraiser.check()
        make = self._for_file.cut if self._wanted.matters(target) else self.cut
        done = self._appraiser.appraised(make(target, structure))
        result, has_data = done.result, self._evidence.has_data
        has_size = target.budget is not None or structure is not None
        if not has_size and self._threshold is None:
            return done.warning(result.fidelity.ruin()) if result.quantization else done
        if not has_data and not (result.fidelity and has_size):
            return done.warning(harm.of_shift(result.output_shift, only_dead=not has_size))
        if (done := done.warning(*self._evidence.problems())).result.warnings:
            return done.warning(result.fidelity.ruin())  # No budget mends poor data.
        return done.warning(harm.of_budget(result, target, make if has_data else None))

    def _within(self, target: Target, max_drop: float, metric: str | None) -> Cut:
        self._searches_fidelity = self._appraiser.bounds_fidelity(metric)
        for_file = self._for_file if self._wanted.matters(target) else None
        if for_file is not None:
            for_file.begin(target)

        def finish(done: Cut) -> Cut:
            return done if for_file is None else for_file.finish(done, target)

        key, own = self._key(self._ranks_by_data, target), inner(target)
        analysis = self._analysis(key, own, may_be_empty=False)
        lowest = factored.lowest_cost(self._subjects[key], analysis, own)
        search = drop_search.DropSearch(self.cut, analysis, own, lowest, self._bar, finish)
        done = self._appraiser.searched(search, analysis.graph, max_drop, metric)
        return done.warning(*self._evidence.problems())

    def cut(
        self,
        target: Target,
        structure: Structure | None = None,
        agree: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> Cut:
        """Selects, cuts, and refits if there is data. `agree` gives all workers the same mask."""
        done = self._cut(target, structure, agree)
        return done.with_result(shipment=Shipment(self._packer))

    def uncut(self) -> Cut:
        """Returns a cut that keeps every channel."""
        analysis = self._analysis(self._key(False, Target()), Target(), may_be_empty=True)
        done = cut.plain(Choice(analysis, np.ones(analysis.channels.count, bool)))
        return done.with_result(score="", frozen=())

    @gc_pause.young_only()
    def _cut(
        self, target: Target, structure: Structure | None, agree: Callable[[np.ndarray], np.ndarray]
    ) -> Cut:
        by_data = self._ranks_by_data and target.budget is not None
        key = self._key(by_data, target, structure)
        only_quantizes = bool(self._wanted.quantize) and target.budget is None and not structure
        for attempts_left in reversed(range(_ATTEMPTS)):
            analysis = self._analysis(key, target, structure is not None or only_quantizes)
            if not analysis.prunable and only_quantizes and structure is None:
                return self.uncut()
            subject, self._tried = self._subjects[key], None
            plain = functools.partial(self._remove, subject, analysis, target, structure, agree)
            try:
                if structure is None and subject.candidates:
                    return factored.to_budget(subject, analysis, target, plain)
                return plain()
            except RebuildError:
                if not attempts_left or obstacles.obstacle(self._model):
                    raise
                # Some code takes a small cut, and not this one.
                graph = holds.pinned(analysis.graph, self._tried, strict=True)
                costs = Costs(analysis.costs.kinds)
                self._subjects[key] = self._subject(graph, key, target.costs[0], costs)
        raise AssertionError

    def _remove(
        self,
        subject: Subject,
        analysis: Analysis,
        target: Target,
        structure: Structure | None,
        agree: Callable[[np.ndarray], np.ndarray],
    ) -> Cut:
        """Makes a cut with no splits, but for those of a structure."""
        choice = choosing.choose(
            analysis, target, structure, subject.uniform if self._is_uniform else None
        )
        choice = dataclasses.replace(choice, keep=agree(choice.keep))
        self._tried = choice.keep
        obstacles.check(self._model, analysis.structure(choice.keep))
        if structure is not None and structure.ranks:
            return factored.to_structure(choice, structure, subject)
        if target.budget is None and structure is None and self._threshold is None:
            return dead_channels.remove(analysis, Selector(analysis, target), self._real_inputs())
        if not self._evidence.has_data:
            return cut.plain(choice, analysis.scores() <= analysis.ranking.threshold)
        return cut.refitted(choice, subject.calibration, self._bar)

    def _key(self, by_data: bool, target: Target, structure: Structure | None = None) -> _Key:
        factors = by_data and target.factor is not False and not self._is_uniform
        return _Key(
            by_data, factors if structure is None else bool(structure.ranks), id(self._examples)
        )

    @property
    def _ranks_by_data(self) -> bool:
        # Nothing varies over a single example, so all channels would tie.
        return self._score is None and self._examples is not None and self._examples.count > 1

    @property
    def _examples(self) -> Examples | None:
        return self._evidence.parts(self._searches_fidelity).fitted

    @property
    def _packer(self) -> Packer:
        if (key := id(found := self._real_inputs())) not in self._packers:
            trace: Any = functools.partial(dispatch.flatten, self._model, self._input_shape)
            self._packers[key] = Packer(self._model, trace, found, self._options)
        return self._packers[key]

    @property
    def _for_file(self) -> ForFile:
        if (key := id(self._real_inputs())) not in self._files:
            self._files[key] = ForFile(self, self._packer, self._wanted, self._options)
        return self._files[key]

    def _real_inputs(self) -> Examples | None:
        """Returns some, if there are any, on which to tell dead channels from live ones."""
        return self._examples or self._evidence.validation

    def _prepare(self, target: Target, log_dir: Path | None) -> None:
        """Checks the arguments, and forgets what was found on other weights."""
        given, costs = self._given_options, target.costs
        if is_for_file := self._wanted.matters(target):
            # A file is timed, whatever the budget.
            given, costs = self._wanted.with_runtime(given, target), [*costs, "time"]
        if self._wanted.quantize and not self._evidence.has_data:
            raise MorphtoolsError("quantize needs some examples as data, to calibrate on.")
        parsed = parse_options(given, self._score, *costs)
        self._options = dataclasses.replace(parsed, verbose=self._options.verbose)
        has_data = self._evidence.has_data or self._evidence.has_validation
        if has_data or is_for_file or log_dir is not None:
            obstacles.check(self._model)
        if log_dir is not None:
            page.check_place(folder := os.path.expanduser(log_dir))
            files.check_writable(folder)
        if (has_data or is_for_file) and self._digest != (digest := libraries.digest(self._model)):
            self._digest, self._subjects, self._packers, self._files = digest, {}, {}, {}
            self._appraiser = Appraiser(self._model, self._evidence)

    @gc_pause.paused()
    def _analysis(self, key: _Key, target: Target, may_be_empty: bool) -> Analysis:
        obstacle = obstacles.obstacle(self._model)
        try:
            if key not in self._subjects:
                graph = self._trace()
                graph = graph if obstacle else holds.pinned(graph, strict=True)
                is_compared = (key.by_data or key.factors) and gate_edits.has_gates(graph)
                graph = _without_gates(graph) if is_compared else graph
                self._subjects[key] = self._subject(graph, key, target.costs[0])
            subject = self._subjects[key]
            return subject.analysis(target.costs[0], may_be_empty or bool(subject.candidates))
        except MorphtoolsError as error:
            if isinstance(self._model, str) or not obstacle:
                raise
            message = f"{obstacle} Its structure file cannot be made either. {error}"
            raise RebuildError(message) from error

    def _trace(self) -> Any:
        if (found := self._examples) is None or self._input_shape is not None:
            return dispatch.flatten(self._model, self._input_shape)
        return keras_adapter.trace_at(self._model, found.specs(found.fixed_batch_size or 1))

    def _subject(self, graph: Any, key: _Key, cost: str, costs: Costs | None = None) -> Subject:
        options = self._options
        if self._wanted.needs_own_runtime(self._given_options):
            runtime: Any = self._for_file.runtime
            options = dataclasses.replace(options, runtime=runtime, threads=None)
        base = by_weights(graph, self._score, cost, self._threshold, options, True, costs=costs)
        coverage = Coverage(base.network.made_groups, "convolution or dense layer")
        factors = key.factors and not obstacles.obstacle(self._model)
        return Subject(base, coverage if key.by_data else None, self._examples, self._bar, factors)


def _checked(structure: Structure | Path | None, target: Target) -> Structure | None:
    if structure is None:
        return None
    if target.budget is not None or target.round_to != 1 or target.min_width != 1:
        raise MorphtoolsError(
            "A structure settles every width, so budget, round_to and min_width cannot go with it."
        )
    if not isinstance(structure, Structure | str | os.PathLike):
        raise MorphtoolsError(
            "structure must say which channels stay: pass a morphtools.Structure, or the path of "
            f"one that was saved. Found {type(structure).__name__}."
        )
    return structure if isinstance(structure, Structure) else Structure.load(structure)


def _without_gates(graph: KerasGraph) -> KerasGraph:
    """A refit compares the two models op by op, and a cut folds the gates away."""
    shapes = Shapes.whole(map_channels(graph))
    plain = gate_edits.cut(graph, shapes)
    if libraries.is_compiled(graph.model):
        optimizer_state.carry_optimizer(graph.model, plain)
    return holds.pinned(proof.prove(graph, shapes, plain), strict=True)


def _write_report(folder: str, done: Cut) -> None:
    analysis, model = done.choice.analysis, done.choice.analysis.graph.model
    course = page.Course(
        model_name=model.name,
        unit=analysis.unit,
        costs=[],
        score_name=analysis.ranking.name,
        scores=analysis.scores(),
        keep=done.choice.keep,
        latency=cpu_latency.cpu_latency([model, done.result.model], noise(analysis.graph)),
    )
    page.write(folder, done.result, course)
