"""A model after analysis: its ops, its channels and its products."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Generic

from morphtools.channels.channel_map import Axis, ChannelMap
from morphtools.channels.propagation import map_channels
from morphtools.costs.product_search import Price, find_products
from morphtools.costs.products import Product, Width, makers
from morphtools.graph import user_constraints
from morphtools.graph.flat import weight_behind
from morphtools.graph.user_constraints import Graph
from morphtools.options import Options


@dataclasses.dataclass(frozen=True)
class Network(Generic[Graph]):
    """What costs, rankings and surgery read.

    Attributes:
        products: The convolutions and matrix products.
        uncounted: The layers that multiply in ways that cannot be counted exactly.
    """

    graph: Graph
    channels: ChannelMap
    products: Sequence[Product]
    uncounted: Sequence[str]

    @classmethod
    def of(cls, graph: Graph, options: Options | None = None) -> "Network[Graph]":
        """Analyses a graph, under the layers that `options` keep, tie or leave out."""
        if options is not None:
            graph = user_constraints.mark(
                graph, options.keep, options.tie, options.input_boundary, options.output_boundary
            )
        channels = map_channels(graph)
        return cls(graph, channels, *find_products(graph, channels))

    def worst_case(self, price: Price) -> "Network[Graph]":
        """Returns it with the products of its branches and loops too, where they have a bound."""
        if not self.uncounted:
            return self
        return Network(self.graph, self.channels, *find_products(self.graph, self.channels, price))

    @functools.cached_property
    def layers(self) -> dict[str, Width]:
        """The output channels of each layer, and any heads, units and embedding widths."""
        named = self.graph.named_axes
        # A stack of recurrent cells has a width for each cell, and none of its own.
        stacks = {
            name.rpartition("/")[0] for name, (w, _) in named.items() if w.role == "recurrent"
        }
        looped = {each.node.layer for each in self.products if each.node.is_adjustable}
        # A layer's output channels are those of its last product with a kernel.
        last = {each.node.layer: each.outputs for each in makers(self.products)}
        made = {name: width for name, width in last.items() if name not in stacks & looped}
        return made | {name: self.channels.weights[w][axis] for name, (w, axis) in named.items()}

    @functools.cached_property
    def nameable(self) -> dict[str, Width]:
        """`layers`, and the names that a structure file may also have for them.

        A layer that holds others stands for the last of them, and a weight's own layer for itself.
        """
        found: dict[str, Width] = {}
        paths = getattr(self.graph, "weight_paths", {})
        for each in makers(self.products):
            parts = each.node.layer.split("/")
            found |= {"/".join(parts[:end]): each.outputs for end in range(1, len(parts))}
        for each in makers(self.products):
            if each.layout and (path := paths.get(weight_behind(each.layout.kernel))):
                found[path] = each.outputs
        return found | self.layers

    @functools.cached_property
    def made_groups(self) -> set[int]:
        """The groups that are output channels of some layer."""
        named = (self.channels.weights[w][axis] for w, axis in self.graph.named_axes.values())
        widths = [*(each.outputs for each in makers(self.products)), *named]
        return {group for width in widths if isinstance(width, Axis) for group in width.groups}

    @property
    def exact_groups(self) -> set[int]:
        """Those of them whose dead channels can go with no change to the others."""
        return self.made_groups - self.channels.frozen.keys() - self.channels.inexact.keys()
