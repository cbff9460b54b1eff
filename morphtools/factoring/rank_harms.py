"""The harm of each rank of each layer, on the scale of the channels' harms."""

import collections
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from morphtools.calibration import linear_maps, trial_cuts
from morphtools.calibration.calibration import Calibration
from morphtools.calibration.trial_cuts import Changes, TrialCuts
from morphtools.channels.structure import Form
from morphtools.factoring import factors
from morphtools.factoring.candidates import Candidate
from morphtools.factoring.decomposition import Decomposition
from morphtools.factoring.statistics import Statistics
from morphtools.outputs import traced

# By a layer and a form, the loss for one example at each rank from 0 up.
Harms = Mapping[tuple[Candidate, Form], np.ndarray]

# A trial leaves this share of a kernel's entries, or fewer if that should do less than this harm.
_TRIAL_SHARE, _TABLE_SHARE, _LEAST_LOSS = 0.55, 0.3, 1e-3
# All trials together take about this many passes over the examples.
_TRIAL_PASSES = 0.8
# Bounds on a trial's ratio to the estimate.
_RATIOS = 0.3, 1000
# A form is dropped untried if it should do this many times the harm of the other.
_HOPELESS = 2


def observe(statistics: Sequence[Statistics], calibration: Calibration) -> None:
    """Completes the statistics with what the pass over the examples does not give."""
    given = calibration.given
    tables = linear_maps.find_tables(given.graph)
    for each in statistics:
        if (key := each.candidate.key) in tables:
            each.count_rows(given, tables[key].lookups, calibration.batches)
        elif key in given.maps:
            each.is_centred = bool(given.offsets(given.maps[key]))


def measure(
    statistics: Sequence[Statistics], calibration: Calibration, step: Callable[[float], None]
) -> Harms:
    """Estimates them, and scales each layer's by a trial. A layer that no data reaches has none."""
    given, levels = calibration.given, calibration.measured.levels
    known = [each for each in statistics if each.is_known]
    harms: dict[tuple[Candidate, Form], np.ndarray] = {}
    for each in (each for each in known if each.candidate.is_table):
        harms[each.candidate, each.candidate.forms[0]] = _of_table(each, calibration)
        step(1 / len(known))
    firsts = {
        key: min(uses, key=lambda u: levels.get(u.output.op, 0)) for key, uses in given.maps.items()
    }
    products = [each for each in known if each.candidate.key in firsts]
    products.sort(key=lambda each: levels[firsts[each.candidate.key].output.op])
    kinds = collections.defaultdict(list)
    for index, each in enumerate(products):
        inputs, outputs = each.candidate.shape
        kinds[firsts[each.candidate.key].taps, np.sign(inputs - outputs)].append(index)
    tried = trial_cuts.spread(kinds.values(), len(products))
    share = _TRIAL_PASSES * sum(b.size for b in calibration.batches) / max(calibration.held_out, 1)
    starts = [firsts[products[index].candidate.key] for index in tried]
    trials = TrialCuts(given, calibration.comparison, starts, share / max(len(tried), 1))
    ratios: dict[Form, dict[int, float]] = collections.defaultdict(dict)
    for index, each in enumerate(products):
        kernel = each.candidate.matrix()
        found = {form: each.decomposition(form, kernel) for form in each.candidate.forms}
        each.release()
        losses = {form: _losses(found[form], each.rows) for form in found}
        harms |= {(each.candidate, form): losses[form] for form in found}
        if index in tried:
            trials.advance()
            usual = {f: losses[f][_rank_at(each.candidate, f, _TRIAL_SHARE)] for f in found}
            for form in (f for f in found if usual[f] <= _HOPELESS * min(usual.values())):
                rank = _trial_rank(each.candidate, form, losses[form])
                loss = trials.loss(_changes(each, form, found[form], rank, calibration))
                if loss > 0 and losses[form][rank] > 0:
                    ratios[form][index] = np.clip(loss / losses[form][rank], *_RATIOS)
        step(1 / len(known))
    scales = {form: trial_cuts.borrowed(kinds.values(), each) for form, each in ratios.items()}
    left = trial_cuts.unrepaired([firsts[each.candidate.key] for each in products], given, levels)
    for index, each in enumerate(products):
        own = [ratios[form][index] for form in ratios if index in ratios[form]]
        near = own or [scales[form][index] for form in scales if index in scales[form]] or [1]
        for form in each.candidate.forms:
            scale = ratios[form].get(index) if own else scales.get(form, {}).get(index)
            harms[each.candidate, form] *= (scale or max(near)) * left[index]
    return {key: each for key, each in harms.items() if np.isfinite(each).all()}


def _losses(found: Decomposition, rows: float) -> np.ndarray:
    return np.append(np.cumsum(found.harms[::-1])[::-1], 0) * rows / 2


def _rank_at(candidate: Candidate, form: Form, share: float) -> int:
    rows, columns = candidate.layout(form).shape(*candidate.shape)
    return math.ceil(share * rows * columns / (rows + columns))


def _trial_rank(candidate: Candidate, form: Form, losses: np.ndarray) -> int:
    harmful = int(np.sum(losses >= _LEAST_LOSS)) - 1
    return max(min(_rank_at(candidate, form, _TRIAL_SHARE), harmful), 1)


def _changes(
    statistics: Statistics, form: Form, found: Decomposition, rank: int, calibration: Calibration
) -> Iterator[tuple[tf.Variable, np.ndarray]]:
    candidate, given = statistics.candidate, calibration.given
    uses = given.maps[candidate.key]
    change = candidate.layout(form).unfolded(found.first(rank) @ found.second(rank))
    change -= candidate.matrix()
    yield uses[0].variable, uses[0].kernel(change[None])
    for offset in given.offsets(uses):
        moved = (statistics.mean @ change).reshape(offset.variable.shape)
        yield offset.variable, -offset.sign * moved


def _of_table(statistics: Statistics, calibration: Calibration) -> np.ndarray:
    """The lookups are fed, since a trace may gather from the variable itself."""
    candidate, given = statistics.candidate, calibration.given
    form, kernel = candidate.forms[0], candidate.matrix()
    losses = _losses(found := statistics.decomposition(form, kernel), statistics.rows or 1)
    changes: Changes = ()
    if candidate.is_tied:
        made = factors.of(statistics, found, rank := _trial_rank(candidate, form, losses), kernel)
        assert made.head is not None
        changes = [(candidate.weight.variable, made.first @ made.head.T - kernel.T)]
    else:
        harmful = int(np.sum(losses >= _LEAST_LOSS * losses[0])) - 1
        rank = max(min(_rank_at(candidate, form, _TABLE_SHARE), harmful), 1)
        made = factors.of(statistics, found, rank, kernel)
    lookups = [node.op for node in linear_maps.find_tables(given.graph)[candidate.key].lookups]
    interpreter, fed = given.interpreter, [op.outputs[0] for op in lookups]
    ids_of = interpreter.function([op.inputs[1] for op in lookups])
    (stage,) = interpreter.stages([traced.flat(given.outputs)], [*interpreter.inputs, *fed])
    run = stage.bind(trial_cuts.replacements(given, changes))

    def outputs(inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        rows = (made.first[np.asarray(ids)] @ made.second for ids in ids_of(inputs))
        values = {id(t): tf.cast(each, t.dtype) for t, each in zip(fed, rows, strict=True)}
        return run(interpreter.start(inputs) | values)

    loss = calibration.comparison.shift_of(outputs).loss
    # Where even that rank loses nothing, the trial says nothing of the lower ones.
    ratio = loss / losses[rank] if min(loss, losses[rank]) > 0 else 1 / (losses[0] or 1)
    return losses * ratio
