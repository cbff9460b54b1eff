"""MorphNet's expand step: widens a learned structure uniformly, up to a budget."""

from collections.abc import Mapping

from morphtools.channels.channel_map import Axis, full_size
from morphtools.channels.structure import Structure
from morphtools.errors import MorphtoolsError
from morphtools.selection import budgets
from morphtools.v1.framework.op_regularizer_manager import OpRegularizerManager
from morphtools.v1.tools import _layers


def expand_structure(
    op_regularizer_manager: OpRegularizerManager, structure: _layers.Widths, budget: float
) -> dict[str, int]:
    """Returns widths by op name for `ConfigurableOps`, all scaled by the largest factor that fits.

    Args:
        op_regularizer_manager: The manager of the regularizer whose cost the budget is in.
        structure: A `Structure`, a dict of alive counts, or the path of a file of either.
        budget: Up to 1 a share of the unpruned model's cost, above 1 an absolute cost.
    """
    if op_regularizer_manager.open_sizes is not None and budget > 1:
        raise MorphtoolsError(
            f"A budget of {budget:g} is absolute, but this model's cost depends on the size that "
            "is fed. Give a share up to 1, or build the model at a fixed size."
        )
    analysis = op_regularizer_manager.analysis
    layers = _layers.layers_by_name(analysis.products)
    structure = _layers.read_widths(structure)
    if not isinstance(structure, Structure):
        structure = _first_channels(structure, layers)
    widths = budgets.expand(analysis, layers, structure.to_mask(layers, analysis.channels), budget)
    prunable = set(analysis.prunable)
    return {
        name: widths[name]
        for name, axis in layers.items()
        if isinstance(axis, Axis) and axis.groups & prunable
    }


def _first_channels(counts: Mapping[str, int], layers: dict[str, Axis | int]) -> Structure:
    """Within one group only the count matters, so any choice of channels will do."""
    sizes = {name: full_size(layers.get(name, count)) for name, count in counts.items()}
    for name, count in counts.items():
        axis = layers.get(name)
        if count > sizes[name]:
            raise MorphtoolsError(f"{name!r} has {sizes[name]} channels, found a count of {count}.")
        if isinstance(axis, Axis) and len(axis.runs) > 1 and count < sizes[name]:
            raise MorphtoolsError(
                f"{name!r} is tied to other layers in pieces, so its count alone does not settle "
                "the cost. Pass the result of StructureExporter.get_structure."
            )
    return Structure({name: range(count) for name, count in counts.items()}, sizes)
