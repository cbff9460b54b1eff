"""What a model costs, layer by layer."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from rich.table import Table

from morphtools._util import amounts, tables
from morphtools.channels.channel_map import full_size
from morphtools.costs import measured_time, piece_times, pieces
from morphtools.costs.network import Network
from morphtools.costs.products import Product
from morphtools.costs.registry import COSTS
from morphtools.errors import MorphtoolsError, printable
from morphtools.frontend import dispatch
from morphtools.graph.flat import Shape, Value
from morphtools.inspection import layers
from morphtools.options import Options
from morphtools.runtimes.bench import Bench

FORMAT, VERSION = "morphtools.profile", 1
_TOTALS = ("macs", "flops", "params", "weight_bits", "weight_bytes", "activation_bytes", "latency")
_ABSENT = ("-", "-", "-")


@dataclasses.dataclass(frozen=True)
class LayerProfile:
    """One layer's part of a `Profile`. What could not be counted is None."""

    name: str
    output_shapes: tuple[Shape | None, ...]
    params: int
    weight_bits: int
    weight_bytes: int
    activation_bytes: int | None
    macs: int | None
    macs_by_bits: dict[int, int]
    latency: float | None
    seconds: float | None = None


@dataclasses.dataclass(frozen=True)
class Profile:
    """What a model costs. Its `str` is a table. No total includes what could not be counted.

    Attributes:
        layers: The same figures for each layer, with its output shapes, without the batch axis.
        uncounted: The layers that multiply in ways that could not be counted.
        macs: Multiply-accumulates of convolutions and matrix products, for one example.
        macs_by_bits: Those by the width of their wider operand.
        params: Entries of all weights, trainable or not.
        weight_bytes: The memory that the weights take as they are stored.
        weight_bits: What they need once their quantizers have been applied.
        activation_bytes: The sum of all layers' outputs, for one example.
        latency: A roofline's estimate in nanoseconds, for one batch on `hardware`.
        runtime: What the model was timed on, if it was.
        seconds: Its measured time for one batch. A layer's includes the element-wise ops after it.
        spread: Half the distance between the quartiles of those timings, in seconds.
    """

    name: str
    layers: tuple[LayerProfile, ...]
    uncounted: tuple[str, ...]
    macs: int
    macs_by_bits: dict[int, int]
    params: int
    weight_bits: int
    weight_bytes: int
    activation_bytes: int
    latency: float
    hardware: str
    batch_size: int
    runtime: str | None = None
    seconds: float | None = None
    spread: float | None = None

    @property
    def flops(self) -> int:
        """Twice the MACs."""
        return 2 * self.macs

    def to_dict(self) -> dict[str, Any]:
        """Returns what `morphtools profile --json` prints."""
        left_out = () if self.runtime else ("runtime", "seconds", "spread")
        fields = dataclasses.asdict(
            self, dict_factory=lambda pairs: {k: v for k, v in pairs if k not in left_out}
        )
        return {"format": FORMAT, "version": VERSION, "flops": self.flops} | fields

    def __str__(self) -> str:
        return "\n".join([tables.text(self._table()), *self._remarks()])

    def _repr_html_(self) -> str:
        return tables.html(self._table()) + tables.paragraphs(self._remarks())

    def _table(self) -> Table:
        headings = "Output", "Params", "Weight bytes", "Activation bytes", "MACs"
        is_timed = self.runtime is not None
        table = tables.table("Layer", *headings, "Time (µs)" if is_timed else "Latency (µs)")
        for each in self.layers:
            table.add_row(each.name, _shapes(each.output_shapes), *_figures(each, is_timed))
        table.add_section()
        table.add_row("Total", "", *_figures(self, is_timed))
        return table

    def _remarks(self) -> list[str]:
        widths = ", ".join(f"{macs:,} at {bits}" for bits, macs in self.macs_by_bits.items())
        bits = f"MACs by bit width: {widths or 'none'}. Weight bits: {self.weight_bits:,}."
        # A measured time takes the roofline's column, so the note on that goes too.
        return [bits, *self._notes()[1 if self.runtime else 0 :]]

    def beside(self, other: "Profile") -> str:
        """Returns two tables that set another model next to this one: by layer, and in total."""
        headings = (
            f"{heading} {side}" for heading in ("Output", "Params", "MACs") for side in "AB"
        )
        rows = tables.table("Layer", *headings)
        ours, theirs = (side._cells_by_layer() for side in (self, other))
        for name in ours | theirs:
            pairs = zip(ours.get(name, _ABSENT), theirs.get(name, _ABSENT), strict=True)
            rows.add_row(name, *(cell for pair in pairs for cell in pair))
        totals = tables.table("Total", "A", "B", "B / A")
        for key in _TOTALS:
            first, second = getattr(self, key), getattr(other, key)
            label = "latency (ns)" if key == "latency" else key.replace("_", " ")
            ratio = f"{second / first:.1%}" if first else ""
            totals.add_row(label, _count(first), _count(second), ratio)
        if self.seconds and other.seconds:
            both = (_count(each * 1e9) for each in (self.seconds, other.seconds))
            totals.add_row("time (ns)", *both, f"{other.seconds / self.seconds:.1%}")
        notes = dict.fromkeys([*self._notes("A"), *other._notes("B")])
        return "\n".join([tables.text(rows), "", tables.text(totals), *notes])

    def _cells_by_layer(self) -> dict[str, tuple[str, str, str]]:
        return {
            each.name: (_shapes(each.output_shapes), _count(each.params), _count(each.macs))
            for each in self.layers
        }

    def _notes(self, label: str = "the model") -> list[str]:
        notes = [
            f"Latency is a roofline for batch {self.batch_size} on {self.hardware}, not a timing."
        ]
        if self.seconds and self.spread is not None:
            time, spread = (amounts.duration(each * 1e9) for each in (self.seconds, self.spread))
            shown = f"{time} ± {spread}" if self.spread else time
            notes.append(f"On {self.runtime}, {label} takes {shown}.")
        if self.uncounted:
            notes.append(f"Not counted in {label}, and in no total: {', '.join(self.uncounted)}.")
        return list(map(printable, notes))


def profile(
    model: Any,
    input_shape: Any = None,
    *,
    hardware: str = "TPUv5e",
    batch_size: int = 1,
    runtime: str | Callable[[Any], float] | None = None,
    threads: int | None = None,
    xla: bool = False,
) -> Profile:
    """Counts what a model costs in inference.

    Args:
        model: Anything that `load` returns, or that `Regularizer` takes.
        input_shape: The shape of one example, where the model leaves a size open.
        hardware: What to estimate the latency for.
        batch_size: The batch to estimate it for, and to time.
        runtime: What to run and time the model on: "tensorflow", "litert", or a function from a
            Keras model to its seconds. By default it is not run.
        threads: For "litert", how many it runs on. By default 1.
        xla: For "tensorflow", whether the model is compiled with XLA.
    """
    if runtime is None and (threads is not None or xla):
        raise MorphtoolsError("threads and xla are settings of a runtime. Pass runtime as well.")
    options = Options(
        hardware=hardware,
        inference_batch=batch_size,
        runtime=Options.runtime if runtime is None else runtime,
        threads=threads,
        xla=xla,
    )
    network = Network.of(dispatch.flatten(model, input_shape))
    graph, products, uncounted = network.graph, network.products, network.uncounted
    latency = COSTS["latency"].make(network, options)
    timing: dict[str, Any] = {}
    seconds: dict[str, float] = {}
    if runtime is not None:
        bench = measured_time.bench_for(network, options)
        whole = bench.whole()
        timing = {"runtime": bench.description, "seconds": whole.value, "spread": whole.spread}
        if bench.runtime is not None:
            seconds = _seconds_by_layer(whole.value, network, bench, batch_size)
    latencies: dict[str, float] = collections.defaultdict(float)
    for node, time in zip(latency.nodes, latency.each(network.channels.sizes), strict=True):
        latencies[node.layer] += float(time)
    by_layer: dict[str, list[Product]] = collections.defaultdict(list)
    for product in products:
        by_layer[product.node.layer].append(product)

    rows = []
    counted: set[Value] = set(graph.ends[0])
    for name, layer in layers.find(model, graph).items():
        # A layer that hands on its input, as dropout does, takes no memory for it.
        fresh = [value for value in layer.outputs if value not in counted]
        counted.update(fresh)
        widths, is_counted = _by_bits(by_layer[name]), name not in uncounted
        rows.append(
            LayerProfile(
                name=name,
                output_shapes=tuple(value.shape and value.shape[1:] for value in layer.outputs),
                params=sum(size for size, _, _ in layer.weights),
                weight_bits=sum(size * bits for size, _, bits in layer.weights),
                weight_bytes=sum(size * stored // 8 for size, stored, _ in layer.weights),
                activation_bytes=_bytes(fresh, graph.batch_size),
                macs=sum(widths.values()) if is_counted else None,
                macs_by_bits=widths,
                latency=latencies[name] if is_counted else None,
                seconds=seconds.get(name, 0.0) if seconds else None,
            )
        )
    summed = {key: sum(getattr(row, key) or 0 for row in rows) for key in _TOTALS if key != "flops"}
    widths = _by_bits(products)
    totals: dict[str, Any] = {**summed, **timing, "macs": sum(widths.values())}
    return Profile(
        name=graph.name,
        layers=tuple(rows),
        uncounted=tuple(uncounted),
        macs_by_bits=widths,
        hardware=hardware,
        batch_size=batch_size,
        **totals,
    )


def _seconds_by_layer(total: float, network: Network, bench: Bench, batch: int) -> dict[str, float]:
    """Shares the whole model's time out by the times of its pieces."""
    parts = pieces.divide(network)
    fitted = piece_times.coefficients(parts, None, network, bench, batch)
    times = [
        np.dot(row, piece_times.terms(full_size(piece.x), full_size(piece.y)))
        for piece, row in zip(parts, fitted, strict=True)
    ]
    by_layer = collections.defaultdict[str, float](float)
    for piece, time in zip(parts, times, strict=True):
        by_layer[piece.head.layer] += float(total * time / (sum(times) or 1))
    return by_layer


def _by_bits(products: Iterable[Product]) -> dict[int, int]:
    totals: dict[int, float] = collections.defaultdict(float)
    for product in products:
        totals[product.bits] += product.macs
    return {bits: round(totals[bits]) for bits in sorted(totals)}


def _bytes(values: Sequence[Value], batch_size: int) -> int | None:
    if not all(value.is_static() for value in values):
        return None
    return sum(value.size() * value.tensor.dtype.size for value in values) // batch_size


def _count(number: float | None) -> str:
    return "not counted" if number is None else f"{number:,.0f}"


def _figures(part: LayerProfile | Profile, is_timed: bool) -> list[str]:
    counts = part.params, part.weight_bytes, part.activation_bytes, part.macs
    if is_timed:
        return [*map(_count, counts), f"{part.seconds * 1e6:,.1f}" if part.seconds else ""]
    return [*map(_count, counts), "" if part.latency is None else f"{part.latency / 1e3:,.3f}"]


def _shapes(shapes: Sequence[Shape | None]) -> str:
    texts = ["?" if s is None else "x".join(str(n or "?") for n in s) or "scalar" for s in shapes]
    return ", ".join(texts[:3]) + (", ..." if len(texts) > 3 else "")
