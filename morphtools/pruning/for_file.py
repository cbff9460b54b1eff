"""Cuts for the file that ships, so that budgets and figures are those of that file.

The cut itself knows nothing of files. A budget of bytes reaches it as one of parameters, and a
budget of time as a share of the whole model's quantized file.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from morphtools._util import amounts
from morphtools.channels.structure import Structure
from morphtools.costs.measured_time import NANOSECONDS, Timing
from morphtools.cutting.cut import Cut
from morphtools.errors import BudgetError, MorphtoolsError, look_up
from morphtools.keras_compat import libraries
from morphtools.options import Options
from morphtools.report.result import Spending
from morphtools.runtimes import stopwatch
from morphtools.selection.target import BYTES, Target
from morphtools.shipping import keras_file
from morphtools.shipping.export import Shipment
from morphtools.shipping.file_runtime import FileRuntime
from morphtools.shipping.packer import KINDS, Packed, Packer

# As shares of a budget.
_AIM, _NEAR_ENOUGH = 0.975, 0.93
# The tries to get near the budget, and those to get under it at all.
_TRIES, _MOST_TRIES = 5, 8
_FLOAT_BYTES = 4


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The arguments that say what file a cut is for."""

    quantize: str | None = None
    file_format: str | None = None

    def __post_init__(self) -> None:
        if self.quantize not in (None, "int8"):
            raise MorphtoolsError(f'quantize must be "int8" or None, found {self.quantize!r}.')
        look_up("file_format", self.suffix, KINDS)
        if self.quantize and self.suffix == ".keras":
            raise MorphtoolsError(keras_file.IS_FLOAT)

    @property
    def suffix(self) -> str:
        """That of the file."""
        return f".{str(self.file_format or 'tflite').lower().removeprefix('.')}"

    def matters(self, target: Target) -> bool:
        """Returns whether a cut has to be made into a file."""
        return bool(self.quantize or self.file_format or BYTES in target.costs)

    def with_runtime(self, options: Mapping[str, Any], target: Target) -> dict[str, Any]:
        """Returns options in which the runtime is the file's, unless they name another."""
        own = "tensorflow" if self.suffix == ".keras" else "litert"
        runtime = options.get("runtime", own)
        is_other = runtime != own or ("runtime" in options and self.suffix == ".onnx")
        if is_other and (self.quantize or "time" not in target.costs):
            raise MorphtoolsError(
                f"The figures are to be those of a {self.suffix} file, which is run on its own "
                f"runtime, and not on {getattr(runtime, '__name__', runtime)!r}. Leave runtime out."
            )
        return {**options, "runtime": runtime}

    def needs_own_runtime(self, options: Mapping[str, Any]) -> bool:
        """Returns whether time must be measured on files, since no named runtime would do."""
        return bool(self.quantize) or (self.suffix == ".onnx" and "runtime" not in options)


class Cutter(Protocol):
    """Makes the cuts."""

    def cut(self, target: Target, structure: Structure | None = None) -> Cut:
        """Returns one that meets a target."""

    def uncut(self) -> Cut:
        """Returns a copy of the whole model."""


def inner(target: Target) -> Target:
    """Returns a target with no budget, in a cost that the selector knows."""
    return dataclasses.replace(target, cost="params") if target.cost == BYTES else target


class ForFile:
    """Serves any number of cuts of one model."""

    def __init__(self, cutter: Cutter, packer: Packer, wanted: Wanted, options: Options) -> None:
        self._cutter, self._packer, self._wanted = cutter, packer, wanted
        self._quantizes = wanted.quantize is not None
        self._float_bytes = 0
        self.runtime = FileRuntime(packer, lambda: self._whole, options)

    def begin(self, target: Target) -> dict[str, Spending]:
        """Raises unless the given model converts, and returns the costs that only a file tells."""
        self._packer.is_for_time = "time" in target.costs
        self._float_bytes = self._float_bytes or len(self._float.content)
        whole = {name: self._whole_cost(name) for name in self._own(target)}
        if self._quantizes or not {BYTES, "time"} & set(target.costs):
            self._packer.forget_float(self._wanted.suffix)
        return whole

    def cut(self, target: Target, structure: Structure | None = None) -> Cut:
        """Returns a cut whose file meets a target. A share is one of the given model in float."""
        whole = self.begin(target)
        if target.budget is None:
            return self.finish(self._cutter.cut(inner(target), structure), target)
        most = {name: _absolute(target.budget_of(name), whole[name].before) for name in whole}
        if len(most) < len(target.costs) or any(whole[n].after > most[n] for n in most):
            return self._search(target, whole, most)
        done = self.finish(self._cutter.uncut(), target, most)
        why = "Quantizing alone meets" if self._quantizes else "The given model meets"
        note = f"{why} the budget, so nothing was cut."
        assert done.result.shipment is not None
        return done.with_result(shipment=dataclasses.replace(done.result.shipment, note=note))

    def finish(self, done: Cut, target: Target, most: Mapping[str, float] | None = None) -> Cut:
        """Makes the file of a cut, and restates the result's costs as those of files."""
        result, most, own = done.result, most or {}, self._own(target)
        if not own and not self._quantizes:
            return done
        if own and libraries.digest(result.model) == self._whole.digest:
            packed = self._whole
        else:
            packed = self._packer.pack(result.model, self._wanted.suffix, self._quantizes)
        costs = {name: each for name, each in result.costs.items() if name in target.costs}
        fields: dict[str, Any] = {"shipment": Shipment(self._packer, packed, most.get(BYTES))}
        if BYTES in own:
            costs[BYTES] = Spending(self._float_bytes, len(packed.content), most.get(BYTES))
        if "time" in own:
            fields["timing"] = timing = self._timing(packed, result.timing)
            before, after = (each * NANOSECONDS for each in (timing.before, timing.after))
            costs["time"] = Spending(before, after, most.get("time"))
        if (first := target.costs[0]) in own:
            fields |= zip(("cost_before", "cost_after", "budget"), costs[first], strict=True)
            fields["unit"] = BYTES if first == BYTES else "ns"
        return done.with_result(costs=costs, **fields)

    def _own(self, target: Target) -> list[str]:
        """Returns the costs that only a file tells."""
        return [n for n in target.costs if n == BYTES or (n == "time" and self._quantizes)]

    def _search(
        self, target: Target, whole: Mapping[str, Spending], most: Mapping[str, float]
    ) -> Cut:
        budgets = {name: target.budget_of(name) for name in target.costs if name != BYTES}
        if "time" in most:
            budgets["time"] = min(1.0, most["time"] / whole["time"].after)
        count = self._packer.model.count_params()
        sizes = {float(count): whole[BYTES].after} if BYTES in most else {}
        most_params = _absolute(budgets.get("params", 1), count)
        best, fewest, tries = None, 2.0, 0
        while tries < (_TRIES if best else _MOST_TRIES):
            tries += 1
            if sizes:
                aim = (
                    count if whole[BYTES].after <= most[BYTES] else _params_for(sizes, most[BYTES])
                )
                budgets["params"] = min(max(aim, fewest), most_params)
            cost = "params" if target.cost == BYTES else target.cost
            try:
                done = self._cutter.cut(dataclasses.replace(target, budget=budgets, cost=cost))
            except BudgetError as error:
                if not sizes or error.budget != budgets["params"] or error.lowest > most_params:
                    raise
                fewest = error.lowest
                continue
            params = done.result.costs["params"].after if sizes else 0
            done = self.finish(done, target, most)
            shares = {name: done.result.costs[name].after / most[name] for name in most}
            if shares.get("time", 0) > 1:  # More of its layers had to stay in float.
                budgets["time"] *= _AIM / shares["time"]
            elif shares.get(BYTES, 0) <= 1 and (not best or _bytes(done) > _bytes(best)):
                best = done
            if not sizes:
                if best:
                    break
                continue
            self._packer.say(
                f"A cut has {_bytes(done):,} bytes, {shares[BYTES]:.1%} of the budget."
            )
            is_stuck, sizes[params] = params in sizes, _bytes(done)
            if best and (is_stuck or _bytes(best) >= _NEAR_ENOUGH * most[BYTES]):
                break
            if shares[BYTES] > 1 and budgets["params"] <= fewest and not best:
                raise self._unreachable(done, target, most[BYTES])
        if best is None:
            raise MorphtoolsError(
                f"None of {tries} cuts met the budget as a {self._wanted.suffix} file. Try again "
                "with a lower one."
            )
        if "params" in target.costs:
            spent = best.result.costs["params"]._replace(budget=most_params)
            first = {"budget": most_params} if target.costs[0] == "params" else {}
            best = best.with_result(costs={**best.result.costs, "params": spent}, **first)
        return best

    def _unreachable(self, done: Cut, target: Target, most: float) -> BudgetError:
        remedy = "Raise it" if self._quantizes else 'Raise it, pass quantize="int8"'
        return BudgetError(
            f"The budget of {amounts.size(most)} cannot be reached. The smallest "
            f"{self._wanted.suffix} file possible{target.describe_widths()} has {_bytes(done):,} "
            f"bytes, where the model's has {self._float_bytes:,} in float. {remedy}, or free the "
            f"frozen channels:{done.choice.analysis.describe_frozen()}",
            budget=most,
            lowest=_bytes(done),
        )

    def _whole_cost(self, name: str) -> Spending:
        """Returns the given model's cost in float, and as the file that is wanted."""
        if name == BYTES:
            return Spending(self._float_bytes, len(self._whole.content), None)
        timing = self._whole_timing
        return Spending(timing.before * NANOSECONDS, timing.after * NANOSECONDS, None)

    def _timing(self, packed: Packed, found: Timing | None) -> Timing:
        """Takes the timing of a cut against the whole file, both under that file's recipe."""
        whole = self._whole_timing
        if packed is self._whole:
            return whole
        if found is None or packed.recipe != self._whole.recipe:
            share, spread = self._ratio(packed, self._whole)
        else:
            share, spread = found.after / found.before, found.spread
        return whole._replace(after=share * whole.after, spread=spread * whole.after / whole.before)

    def _ratio(self, packed: Packed, other: Packed) -> stopwatch.Reading:
        call, reference = map(self._packer.call_of, (packed, other))
        return stopwatch.ratio(call, reference, packed.session.clock)

    @property
    def _float(self) -> Packed:
        return self._packer.given(self._wanted.suffix, quantizes=False)

    @property
    def _whole(self) -> Packed:
        return self._packer.given(self._wanted.suffix, self._quantizes)

    @functools.cached_property
    def _whole_timing(self) -> Timing:
        whole = self._whole
        share, spread = self._ratio(whole, self._float)
        seconds = stopwatch.seconds(self._packer.call_of(whole), whole.session.clock).value
        return Timing(whole.description, seconds / share, seconds, spread)


def _absolute(budget: float, full: float) -> float:
    return budget * full if budget <= 1 else budget


def _bytes(done: Cut) -> int:
    return int(done.result.costs[BYTES].after)


def _params_for(sizes: Mapping[float, float], most: float) -> float:
    """Reads how many parameters a budget allows off the sizes of the files so far."""
    aim = _AIM * most
    over = sorted(params for params, size in sizes.items() if size > aim)
    if under := [params for params in sizes if params < over[0]]:
        pair = max(under), over[0]
        return float(np.interp(aim, [sizes[each] for each in pair], pair))
    slope = min(sizes[over[0]] / over[0], _FLOAT_BYTES)
    if len(over) > 1:
        slope = max((sizes[over[-1]] - sizes[over[0]]) / (over[-1] - over[0]), slope / 4)
    return over[0] - (sizes[over[0]] - aim) / slope
