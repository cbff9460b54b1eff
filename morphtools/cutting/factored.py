"""Makes a cut in which layers may be factored, and keeps it only if it beats channels alone."""

import dataclasses
import gc
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from morphtools._util import gc_pause
from morphtools.calibration.calibration import Calibration
from morphtools.calibration.traced import Traced
from morphtools.channels.structure import Form, Structure
from morphtools.costs.measured_time import NANOSECONDS, MeasuredTime, Timing
from morphtools.costs.network import Network
from morphtools.cutting import cut, timed
from morphtools.cutting.cut import Choice, Cut
from morphtools.cutting.subject import Subject
from morphtools.errors import BudgetError, RebuildError, first_line
from morphtools.factoring import assembly, candidates, prices
from morphtools.factoring.candidates import Split, Splits
from morphtools.factoring.choice import Chooser
from morphtools.frontend import keras_adapter
from morphtools.keras_compat.protocols import Model
from morphtools.outputs.comparison import Comparison
from morphtools.selection.analysis import Analysis
from morphtools.selection.budgets import Limit
from morphtools.selection.selector import Selector
from morphtools.selection.target import Target
from morphtools.surgery import surgery
from morphtools.surgery.planning import Shapes
from morphtools.surgery.surgery import Surgery

# Splits must leave at most this share of the loss, since they change the kinds of layer.
_WORTHWHILE = 0.9
# Where they should leave under this share, a costly model is not cut a second time.
_SURE, _COSTLY_MACS = 0.5, 1e11
# The tries to get near the budget, and those to get under it at all.
_TRIES, _MOST_TRIES = 3, 6
_COMPARED_EXAMPLES = 512


class _Built(NamedTuple):
    """A factored model before it has its weights, with what it was found to cost."""

    surgery: Surgery
    keep: np.ndarray
    splits: Splits
    costs: Mapping[str, float]
    timing: Timing | None


def to_budget(
    subject: Subject, analysis: Analysis, target: Target, plain: Callable[[], Cut]
) -> Cut:
    """Returns the better cut. `plain` makes the one that only removes channels."""
    selector = Selector(analysis, target)
    chooser = Chooser(analysis, selector, subject.candidates)
    try:
        limits = selector.limits(chooser.most_saved())
    except BudgetError:
        if timed.is_timed(analysis, target) and analysis.prunable:
            return plain()  # The lowest time is known only once the narrowest model is timed.
        raise
    if all(each.budget >= each.full for each in limits):
        return plain()
    can_do_without = all(each.room(selector.widths.floors) >= 0 for each in limits)
    try:
        found = _settle(subject, analysis, chooser, limits)
    except RebuildError:
        if not can_do_without:
            raise
        found = None
    if found is None:
        return plain()
    built, harm, plain_harm = found
    done = _carry_out(Choice(analysis, built.keep, limits), built, subject)
    is_cheap = not is_costly(analysis, sum(each.size for each in subject.calibration.batches))
    if not is_cheap:
        gc.collect()  # The model that was refitted is as large as the given one.
    if not can_do_without or (not is_cheap and harm < _SURE * plain_harm):
        return done
    try:
        other = plain()
    except BudgetError:
        return done
    return done if _wins(done, other, subject.calibration, is_cheap) else other


def to_structure(choice: Choice, structure: Structure, subject: Subject) -> Cut:
    """Makes the splits that a structure names. With no data they are plain decompositions."""
    splits = candidates.splits_of(structure, subject.candidates)
    built = _build(choice.analysis, choice.keep, splits, [choice.analysis.cost_name])
    return _carry_out(choice, built, subject)


def stored(done: Cut) -> list[tuple[int, Form, int]]:
    """Returns a cut's splits by each layer's place, since names may differ between processes."""
    structure = done.result.structure
    found = enumerate(candidates.find(done.choice.analysis) if structure.ranks else ())
    names = [(at, each.name) for at, each in found if each.name in structure.ranks]
    return [(at, structure.forms[name], structure.ranks[name]) for at, name in names]


def bare(choice: Choice, splits: Sequence[tuple[int, Form, int]]) -> Cut:
    """Repeats a cut with its `stored` splits, for a model whose weights come from elsewhere."""
    if not splits:
        return cut.bare(choice)
    found, names = candidates.find(choice.analysis), [each.name for each in choice.limits]
    own = {found[at]: Split(form, rank) for at, form, rank in splits}
    return _described(choice, _build(choice.analysis, choice.keep, own, names), np.nan)


def is_costly(analysis: Analysis, examples: int) -> bool:
    """Returns whether a pass over so many examples takes more than a few seconds."""
    return sum(each.macs for each in analysis.products) * examples > _COSTLY_MACS


def lowest_cost(subject: Subject, analysis: Analysis, target: Target) -> float:
    """Returns the least that a cut can cost."""
    selector = Selector(analysis, target)
    saved = Chooser(analysis, selector, subject.candidates).most_saved()
    return analysis.cost(selector.widths.floors) - saved[0]


def _settle(
    subject: Subject, analysis: Analysis, chooser: Chooser, limits: Sequence[Limit]
) -> tuple[_Built, float, float] | None:
    """Builds the best selection, and corrects its aim where the model costs more than its prices.

    Returns:
        That, with its harm and the harm of channels alone, or None if no split is worthwhile.
    """
    budgets = np.array([each.budget for each in limits])
    goals, near_enough = budgets * np.array([timed.margins(each.cost) for each in limits]).T
    aims, best, last = goals, None, None
    for tries in range(1, _MOST_TRIES + 1):
        aimed = [dataclasses.replace(e, budget=aim) for e, aim in zip(limits, aims, strict=True)]
        split, plain = chooser.choose(aimed, subject.rank_harms)
        if tries == 1:
            plain_harm = np.inf if plain is None else plain.harm
        if split is None or split.harm >= _WORTHWHILE * plain_harm:
            break
        if last is None or split.splits != last.splits or (split.keep != last.keep).any():
            built = _build(analysis, split.keep, split.splits, [each.name for each in limits])
        costs, last = np.array([built.costs[each.name] for each in limits]), split
        if (costs <= budgets).all():
            best = min(filter(None, [best, (built, split.harm, plain_harm)]), key=lambda e: e[1])
            is_near = costs >= np.minimum(near_enough, 0.98 * np.array(split.costs))
            if is_near.all():
                break
        if best and tries >= _TRIES:
            break
        aims = goals * split.costs / np.maximum(costs, 1e-30) * 0.99 ** (tries - 1)
        aims = np.minimum(aims, [each.full for each in limits])
    return best


@gc_pause.paused()
def _build(analysis: Analysis, keep: np.ndarray, splits: Splits, names: Sequence[str]) -> _Built:
    """The costs are those of the model itself, by a second trace, or as timed."""
    graph, options = analysis.graph, prices.without_names(analysis.options)
    done = assembly.build(graph, Shapes(analysis.channels, keep), splits)
    try:
        network = Network.of(keras_adapter.trace_at(done.model, graph.input_specs), options)
    except Exception as error:  # The user's code may fail in any way.
        raise surgery.failure(graph.model, first_line(error)) from error
    costs, timing = {}, None
    for name in {analysis.cost_name, *names}:
        if isinstance(cost := analysis.cost_named(name), MeasuredTime):
            for pair in done.editor.pairs.values():
                prices.scramble(pair)
            ranks = (f"{each.name} {split}" for each, split in splits.items())
            timing = cost.timing(
                [*analysis.channels.counts(keep).tolist(), *ranks], lambda: done.model
            )
            costs[name] = timing.after * NANOSECONDS
        else:
            kind = analysis.costs.kinds[name]
            costs[name] = kind.make(kind.counted(network, options), options)(network.channels.sizes)
    return _Built(done, keep, splits, costs, timing)


def _carry_out(choice: Choice, built: _Built, subject: Subject) -> Cut:
    """Works the weights out on a model that has only lost channels.

    That model has the given one's ops, so that the refit can compare the two.
    """
    model, fields, loss = built.surgery.model, {}, np.nan
    if subject.examples is None:
        narrow = cut.sliced(choice)
        thinned = assembly.thinnings(narrow, built.splits, {})
        assembly.fill(built.surgery, narrow, built.splits, thinned)
        shift = cut.shift_on_noise(choice.analysis.graph, model)
    else:
        calibration = subject.calibration
        narrow, graph = cut.traced(choice, calibration)
        thinned = assembly.thinnings(narrow, built.splits, subject.statistics)
        calibration.fit(narrow, Traced(graph), thinned, subject.bar)
        assembly.fill(built.surgery, narrow, built.splits, thinned)
        loss, shift = calibration.comparison.shift_of(_forward(model, calibration))
        fields = {"held_out": calibration.held_out, "warnings": tuple(calibration.problems)}
    return dataclasses.replace(_described(choice, built, shift), loss=loss).with_result(**fields)


def _described(choice: Choice, built: _Built, shift: float) -> Cut:
    widths = choice.analysis.structure(choice.keep)
    ranks = {each.name: split.rank for each, split in built.splits.items()}
    forms = {each.name: split.form for each, split in built.splits.items()}
    done = cut.described(choice, built.surgery, shift, built.costs, built.timing)
    structure = Structure(widths.kept, widths.original, ranks, forms)
    return done.with_result(structure=structure)


def _forward(model: Model, calibration: Calibration) -> Callable:
    with gc_pause.paused():
        return Traced(calibration.trace(model)).forward()


def _wins(split: Cut, plain: Cut, calibration: Calibration, is_cheap: bool) -> bool:
    """Few examples are held out, so the fitted ones must agree, where they are soon run."""
    if not is_cheap or not split.loss < plain.loss:
        return split.loss < _WORTHWHILE * plain.loss
    sizes = np.cumsum([each.size for each in calibration.batches])
    batches = calibration.batches[: int(np.searchsorted(sizes, _COMPARED_EXAMPLES)) + 1]
    fitted = Comparison(calibration.given.forward(), calibration.measured.kinds, batches)
    own, other = (fitted.shift_of(_forward(e.result.model, calibration)) for e in (split, plain))
    return own.loss < _WORTHWHILE * other.loss
