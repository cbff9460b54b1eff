"""A model after analysis: its ops, its channels and its products."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Generic

from morphtools.channels.channel_map import ChannelMap
from morphtools.channels.propagation import map_channels
from morphtools.costs.product_search import find_products
from morphtools.costs.products import Product, Width, made_groups, output_axes
from morphtools.graph import user_constraints
from morphtools.graph.user_constraints import Graph
from morphtools.options import Options


@dataclasses.dataclass(frozen=True)
class Network(Generic[Graph]):
    """What costs, rankings and surgery read.

    Attributes:
        products: The convolutions and matrix products.
        uncounted: The layers that multiply in ways that cannot be counted.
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

    @functools.cached_property
    def layers(self) -> dict[str, Width]:
        """The output channels of each layer, and the heads of each attention layer."""
        return output_axes(self.products) | {
            f"{name}/heads": self.channels.weights[weight][axis]
            for name, (weight, axis) in self.graph.heads.items()
        }

    @functools.cached_property
    def made_groups(self) -> set[int]:
        """The groups that are output channels of some layer."""
        return made_groups(self.products)
