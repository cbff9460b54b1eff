"""Finds the layers that may be factored."""

import collections
import dataclasses
import inspect
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from morphtools.calibration import linear_maps
from morphtools.calibration.data_ranking import MOST_INPUTS
from morphtools.calibration.linear_maps import Table
from morphtools.channels.structure import Form, Structure
from morphtools.errors import MorphtoolsError, suggestion
from morphtools.factoring.layout import Layout
from morphtools.frontend.calls import Call
from morphtools.graph.flat import Node, Weight
from morphtools.keras_compat import layer_kinds, libraries
from morphtools.keras_compat.protocols import Layer
from morphtools.selection.analysis import Analysis
from morphtools.surgery import pairs, record, unseen_uses
from morphtools.surgery.factored_layer import FactoredMixin

# The eigenvectors of a larger matrix would take minutes.
_MOST_DIRECTIONS = 4096
# Above so many outputs, and twice the inputs, the gradients are taken back through the kernel.
_WIDE = 1024
_LIBRARIES = "keras.", "tf_keras."
_KERNEL_NAMES = {"kernel", "embeddings", "weights", "get_weights", "set_weights"}


@dataclasses.dataclass(frozen=True, eq=False)
class Candidate:
    """One layer whose kernel only it reads. A tied table is seen as the kernel of its head.

    Attributes:
        nodes: Its products and lookups.
        shape: The inputs and the outputs of its kernel, as a matrix.
        is_stock: Whether only graphs of layers hold it, so that stock layers can take its place.
    """

    name: str
    layer: Layer
    weight: Weight
    calls: Sequence[Call]
    nodes: Sequence[Node]
    forms: Sequence[Form]
    shape: tuple[int, int]
    is_stock: bool

    @property
    def key(self) -> int:
        """The id of its variable."""
        return id(self.weight.variable)

    @property
    def is_table(self) -> bool:
        return pairs.is_table(self.layer)

    @property
    def is_tied(self) -> bool:
        return "tied" in self.forms

    @property
    def is_wide(self) -> bool:
        """Whether the moment of its outputs' gradients is too large to be worth its place."""
        return self.shape[1] > max(2 * self.shape[0], _WIDE)

    @property
    def axes(self) -> tuple[list[int], list[int]]:
        """Those of the stored kernel that make up its inputs, and its outputs."""
        summed, made = pairs.axes(self.layer)
        return (made, summed) if self.is_tied else (summed, made)

    def layout(self, form: Form) -> Layout:
        """Returns how a form divides the window."""
        if form != "axes":
            return Layout(1, 1)
        return Layout(self.weight.shape[0], math.prod(self.weight.shape[1:-2]))

    def matrix(self, layer: Layer | None = None) -> np.ndarray:
        """Returns its kernel, or that of its copy."""
        found = pairs.matrix(layer or self.layer)
        return found.T if self.is_tied else found


class Split(NamedTuple):
    """How one layer is factored."""

    form: Form
    rank: int


Splits = dict[Candidate, Split]
_Holders = dict[int, list[Layer]]


def find(analysis: Analysis) -> list[Candidate]:
    """Returns them in the order of their first calls."""
    graph, calls = analysis.graph, collections.defaultdict[int, list[Call]](list)
    for call in graph.calls:
        calls[id(call.layer)] += [call] if pairs.forms(call.layer) else []
    uses = {key: Table((), each) for key, each in linear_maps.find(graph).items()}
    uses |= linear_maps.find_tables(graph)
    weights, holders = {id(each.variable): each for each in graph.weights}, _holders(graph.model)
    layers, found = libraries.sublayers(graph.model), []
    has_masks = any(getattr(e, "mask_zero", 0) or layer_kinds.is_a(e, "Masking") for e in layers)
    for own in filter(None, calls.values()):
        layer, key = own[0].layer, id(libraries.unwrapped(pairs.kernel_of(own[0].layer)))
        if key not in uses or not _is_free(own, uses[key], holders):
            continue
        is_stock = all(map(record.is_plain_graph, holders[id(layer)]))
        name = graph.weight_paths.get(weights[key], own[0].name)
        nodes = [*uses[key].lookups, *(each.node for each in uses[key].heads)]
        is_tied = bool(uses[key].lookups and uses[key].heads)
        forms = [form for form in pairs.forms(layer) if (form == "tied") == is_tied]
        rows, columns = pairs.sizes(layer, "channels")
        shape = (columns, rows) if is_tied else (rows, columns)
        each = Candidate(name, layer, weights[key], own, nodes, forms, shape, is_stock)
        each = dataclasses.replace(each, forms=[form for form in forms if _can_solve(each, form)])
        is_kept = any(f"{name}/".startswith(f"{kept}/") for kept in analysis.options.keep)
        is_inside = graph.outside.isdisjoint(nodes)
        if each.forms and is_inside and not is_kept and _can_stand_in(each, has_masks):
            found.append(each)
    return found


def splits_of(structure: Structure, found: Sequence[Candidate]) -> Splits:
    """Returns those that a structure names."""
    by_name, splits = {each.name: each for each in found}, {}
    for name, rank in structure.ranks.items():
        if name not in by_name or structure.forms[name] not in by_name[name].forms:
            raise MorphtoolsError(
                f"The structure factors {name!r} by {structure.forms[name]}, and the model has no "
                f"such layer that can be factored so. {suggestion(name, by_name)}"
            )
        splits[by_name[name]] = Split(structure.forms[name], rank)
    return splits


def _holders(model: Layer) -> _Holders:
    """Returns by the id of each layer those that hold it, or none if a method reads its weights."""
    found = collections.defaultdict(list)
    for parent in libraries.sublayers(model):
        for part in libraries.sublayers(parent, recursive=False)[1:]:
            found[id(part)].append(parent)
    for parent in filter(layer_kinds.is_users, libraries.sublayers(model)):
        for part in _read_by_methods(parent):
            found[id(part)] = []
    return found


def _read_by_methods(parent: Layer) -> Iterator[Layer]:
    """Yields the sublayers whose weights a method may read, where no trace shows it."""
    for method, names in unseen_uses.names_in_methods(parent):
        if method not in ("__init__", "build") and not names.isdisjoint(_KERNEL_NAMES):
            for owner in libraries.sublayers(parent):
                held = (value for name, value in vars(owner).items() if name in names)
                for value in held:
                    members = value.values() if isinstance(value, dict) else value
                    members = members if isinstance(value, dict | list | tuple) else [value]
                    yield from filter(libraries.is_layer, members)
            if "kernel" in names and not names.isdisjoint(("get_layer", "layers")):
                yield from libraries.sublayers(parent, recursive=False)[1:]


def _is_free(calls: Sequence[Call], uses: Table, holders: _Holders) -> bool:
    layer = calls[0].layer
    kernel, is_table = pairs.kernel_of(layer), pairs.is_table(layer)
    return (
        len(calls) == len(uses.lookups) + len(uses.heads)
        and is_table == bool(uses.lookups)
        and all(call.inputs and call.inputs[0].is_static() and call.outputs for call in calls)
        and kernel.constraint is None
        and libraries.unwrapped(kernel).dtype == "float32"
        and not layer_kinds.obstacle(layer)
        and bool(holders[id(layer)])
        and all(_takes_any_layer(each, holders) for each in holders[id(layer)])
        and (is_table or all(_is_laid_out_alike(layer, each) for each in uses.heads[:1]))
    )


def _takes_any_layer(holder: Layer, holders: _Holders) -> bool:
    """Stock layers, and subclasses of them, make their own sublayers or look into them."""
    if isinstance(holder, FactoredMixin):
        return False
    if layer_kinds.is_a(holder, *layer_kinds.ATTENTION):
        return _is_recorded(holder, holders)
    library = libraries.of(holder).LIBRARY
    stock = next(k for k in inspect.getmro(type(holder)) if k.__module__.startswith(_LIBRARIES))
    return libraries.is_model(holder) or stock is library.layers.Layer


def _is_recorded(layer: Layer, holders: _Holders) -> bool:
    """Returns whether a layer is part of a class, whose record repeats a cut when it is loaded."""
    is_class = layer_kinds.is_users(layer) and not record.is_plain_graph(layer)
    outer = holders.get(id(layer), [])
    return is_class or (bool(outer) and all(_is_recorded(each, holders) for each in outer))


def _is_laid_out_alike(layer: Layer, use: linear_maps.LinearMap) -> bool:
    """Keras turns some einsums into matrix products, in an order of its own."""
    if pairs.kind_of(layer) != "EinsumDense":
        return use.shape[0] == 1
    places = np.arange(math.prod(use.shape), dtype=np.int32).reshape(use.variable.shape)
    return np.array_equal(use.matrices(places)[0], pairs.matrix(layer, places))


def _can_solve(candidate: Candidate, form: Form) -> bool:
    rows, columns = candidate.layout(form).shape(*candidate.shape)
    if form == "axes" and (candidate.is_wide or candidate.shape[0] > MOST_INPUTS):
        return False
    if candidate.is_table and not candidate.is_tied and rows < columns:
        return False
    return 1 < min(rows, columns) <= _MOST_DIRECTIONS


def _can_stand_in(candidate: Candidate, has_masks: bool) -> bool:
    """A `Sequential` takes one rank, has no way back, casts real numbers, and warns of a mask."""
    layer, given = candidate.layer, [call.inputs[0] for call in candidate.calls]
    if not candidate.is_stock:
        return True
    if candidate.is_table:
        is_safe = layer.dtype_policy.name == "float32" or not given[0].tensor.dtype.is_floating
    else:
        is_safe = not has_masks or not layer.supports_masking or len(given[0].shape or ()) < 3
    is_one_rank = len({len(each.shape or ()) for each in given}) == 1
    return is_one_rank and is_safe and not candidate.is_tied
