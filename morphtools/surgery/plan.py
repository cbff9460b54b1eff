"""A cut as an immutable value, which holds for the same model in any process."""

import collections
import types
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import pydantic

from morphtools.channels.structure import Form
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Layer
from morphtools.keras_compat.shape_changes import Change

# Marks a tensor among the arguments of a call.
TENSOR = "__tensor_spec__"

_K = TypeVar("_K")
_V = TypeVar("_V")
_Self = TypeVar("_Self", bound="Value")
Frozen = Annotated[
    Mapping[_K, _V],
    pydantic.AfterValidator(lambda given: types.MappingProxyType(dict(given))),
    pydantic.WrapSerializer(lambda held, serialize: serialize(dict(held))),
]
# The positions that stay on one axis of a weight, as in `weight_slices.Kept`.
Indices = tuple[int, ...] | tuple[tuple[int, ...], ...]


class Value(pydantic.BaseModel):
    """Is compared by content, and written, read and pickled as JSON."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, validate_default=True)

    def changed(self: _Self, **fields: object) -> _Self:
        """Returns a copy in which these fields differ."""
        return type(self)(**{**dict(self), **fields})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).model_validate_json, (self.model_dump_json(),)


class Follower(Value):
    """A new layer to put after another: a Gate, or a stock layer of this class and config."""

    kind: str = pydantic.Field(pattern="^(Gate|Identity|Rescaling)$")
    config: Frozen[str, Any]
    # Whether it becomes a step in a graph of layers. If not, the other layer calls it.
    is_step: bool = True


class Edit(Value):
    """What changes in one layer or operation.

    Attributes:
        weights: By their positions among the layer's own weights.
        kept: For a slice, the positions that stay on each axis of its input, counted from the end.
        attributes: What a function given to `extend.register_attributes` returned.
        is_dropped: Whether the layer goes, with any `follower` in its place.
        call: For a class of the user's, the arguments of a call that builds all its sublayers.
        rank: For a layer that is factored into two thin ones, the width between them.
        is_stock: Whether those two become a stock `Sequential`.
    """

    weights: Frozen[int, Change] = {}
    inputs: tuple[Change, ...] = ()
    outputs: tuple[Change, ...] = ()
    kept: Frozen[int, tuple[int, ...]] = {}
    attributes: Frozen[str, Any] | None = None
    follower: Follower | None = None
    is_dropped: bool = False
    policy: str | None = None
    call: Any = None
    rank: pydantic.PositiveInt | None = None
    form: Form = "channels"
    is_stock: bool = False

    @property
    def has_new_inputs(self) -> bool:
        return any(old != new for old, new in self.inputs)


class Plan(Value):
    """One cut of a model or layer. Both mappings are keyed by `addresses`.

    Attributes:
        edits: Of the layers that change, and of all that hold those.
        indices: By a layer, the position of one of its weights and an axis, what stays of it. A
            weight that shrinks and has none is left to be filled, as from a file.
    """

    edits: Frozen[str, Edit] = {}
    indices: Frozen[str, Frozen[int, Frozen[int, Indices]]] = {}


def addresses(root: Layer) -> dict[str, Layer]:
    """Names each layer by its class and count, since its own name may differ in another process."""
    counts = collections.Counter[str]()
    found = {}
    for layer in libraries.members(root):
        kind = type(layer).__name__
        found[f"{kind}:{counts[kind]}"] = layer
        counts[kind] += 1
    return found
