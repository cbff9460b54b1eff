"""Names layers as MorphNet does, by their ops, and reads structures that use those names."""

import os
from collections.abc import Iterable, Mapping

import tensorflow as tf

from morphtools._util import files
from morphtools.channels.channel_map import Axis
from morphtools.channels.structure import FORMAT, Structure
from morphtools.costs.products import Product, makers
from morphtools.errors import MorphtoolsError

# Widths by op name, or the path of a file of them.
Widths = Mapping[str, int] | str | os.PathLike[str]


def layer_ops(products: Iterable[Product]) -> dict[tf.Operation, Axis | int]:
    """Returns the output channels of each op whose width a model builder chooses."""
    return {
        each.node.op: each.outputs
        for each in makers(products)
        if each.layout is not None and not each.layout.is_depthwise
    }


def layers_by_name(products: Iterable[Product]) -> dict[str, Axis | int]:
    """The same, by the names of the ops."""
    return {op.name: width for op, width in layer_ops(products).items()}


def read_widths(source: Widths) -> Mapping[str, int]:
    """Returns a mapping as it is, or reads a structure file or a file of alive counts."""
    if not isinstance(source, str | os.PathLike):
        return source
    content = files.read_json(source)
    if isinstance(content, dict) and content.get("format") == FORMAT:
        return Structure.decode(content, os.fspath(source))
    if not isinstance(content, dict):
        raise MorphtoolsError(f"{source} must hold a JSON object of op names and widths.")
    for name, width in content.items():
        if type(width) is not int or width < 0:
            raise MorphtoolsError(
                f"{source}: the width of {name!r} must be a whole number, found {width!r}."
            )
    return content
