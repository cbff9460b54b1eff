"""Marks a flat graph with the user's wishes: layers to keep whole, layers to tie, a boundary."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from morphtools.errors import MorphtoolsError, suggestion
from morphtools.graph.flat import PRODUCT_OPS, FlatGraph, Node, Pin, Value

Graph = TypeVar("Graph", bound=FlatGraph)


def mark(
    graph: Graph,
    keep: Sequence[str],
    tie: Sequence[Sequence[str]],
    input_boundary: Sequence[str],
    output_boundary: Sequence[str],
) -> Graph:
    """Returns the graph with pins, ties and a boundary at the layers of these names."""
    if not (keep or tie or input_boundary or output_boundary):
        return graph
    layers: dict[str, list[Node]] = {}
    for node in graph.nodes:
        if node.is_activation and node.type != "Input":
            layers.setdefault(node.layer, []).append(node)

    def nodes_of(argument: str, name: str) -> list[Node]:
        """Finds a layer, or all the layers of a nested model or a name scope."""
        found = {key for key in layers if key == name or key.startswith(f"{name}/")}
        if not found:
            raise MorphtoolsError(f"{argument} names no layer {name!r}. {suggestion(name, layers)}")
        return [node for node in graph.nodes if node.layer in found and node.is_activation]

    def ends(argument: str, names: Sequence[str]) -> list[Value]:
        return [value for name in names for value in _results(nodes_of(argument, name))]

    kept = ends("keep", keep) + [
        node.outputs[0]
        for name in keep
        for node in nodes_of("keep", name)
        if node.type in PRODUCT_OPS
    ]
    pins = [*graph.pins, Pin("kept whole by request", kept, is_requested=True)]
    outside: frozenset[Node] = frozenset()
    if input_boundary or output_boundary:
        starts = ends("input_boundary", input_boundary)
        stops = ends("output_boundary", output_boundary)
        outside = frozenset(graph.nodes) - _between(starts, stops or _results(graph.nodes))
        beyond = [
            v
            for node in graph.nodes
            if node in outside and node.is_activation
            for v in node.outputs
        ]
        pins.append(Pin("at or beyond the boundary", stops + beyond, is_requested=True))
    ties = [ends("tie", names) for names in tie]
    return dataclasses.replace(graph, pins=pins, ties=ties, outside=outside)


def _results(nodes: Sequence[Node]) -> list[Value]:
    """Returns the activations of these nodes that none of them reads."""
    read = {value.node for node in nodes for value in node.inputs}
    return [node.outputs[0] for node in nodes if node.is_activation and node not in read]


def _between(starts: Sequence[Value], stops: Sequence[Value]) -> set[Node]:
    """Returns the nodes that `stops` depend on, up to and without those of `starts`."""
    walls = {value.node for value in starts}
    inside: set[Node] = set()
    stack = [value.node for value in stops]
    while stack:
        node = stack.pop()
        if node not in inside and node not in walls:
            inside.add(node)
            stack += [value.node for value in node.inputs]
    return inside
