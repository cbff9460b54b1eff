"""The widths that a model's layers keep, and the file that stores them."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from rich.table import Table

from morphtools._util import files, tables
from morphtools.channels.channel_map import Axis, ChannelMap, full_size
from morphtools.errors import MorphtoolsError, sentence, suggestion

FORMAT = "morphtools.structure"
_FORM_WORDS = {"channels": "", "axes": " by axes", "tied": " with its head"}

# How a layer is factored: its whole window first, one axis of it first, or as a table and a head.
Form = Literal["channels", "axes", "tied"]

_Count = Annotated[int, pydantic.Field(ge=0, strict=True)]


class _Section(pydantic.BaseModel):
    """An object whose keys may be in any letter case."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        lowered: dict[str, Any] = {}
        for key, value in content.items():
            if (name := str(key).lower()) not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggestion(name, cls.model_fields)}")
            if name in lowered:
                raise ValueError(f"the key {name!r} is repeated. Keep one of them")
            is_word = name in ("form", "format") and isinstance(value, str)
            lowered[name] = value.lower() if is_word else value
        return lowered


class _Layer(_Section):
    width: _Count
    original_width: _Count
    kept: list[_Count]

    @pydantic.model_validator(mode="after")
    def _agree(self) -> "_Layer":
        inside = {index for index in self.kept if index < self.original_width}
        if not len(inside) == len(self.kept) == self.width:
            raise ValueError("kept must hold `width` different indices below original_width")
        return self


class _Split(_Section):
    rank: Annotated[int, pydantic.Field(ge=1, strict=True)]
    form: Form = "channels"


class _File(_Section):
    format: Literal["morphtools.structure"]
    version: Literal[1, 2]
    layers: dict[str, _Layer]
    factored: dict[str, _Split] = {}


class Structure(dict[str, int]):
    """A dict from the name of each convolution or dense layer to the channels that it keeps.

    A layer inside a nested model is named "model/layer".

    Attributes:
        kept: For each layer, the indices of the output channels that it keeps.
        original: For each layer, its width before pruning.
        ranks: For each layer that is factored, the width between its two parts.
        forms: For each of those, "channels", "axes" or "tied".
    """

    def __init__(
        self,
        kept: Mapping[str, Sequence[int]],
        original: Mapping[str, int],
        ranks: Mapping[str, int] | None = None,
        forms: Mapping[str, Form] | None = None,
    ) -> None:
        super().__init__({name: len(indices) for name, indices in kept.items()})
        self.kept = {name: tuple(sorted(indices)) for name, indices in kept.items()}
        self.original, self.ranks = dict(original), dict(ranks or {})
        self.forms = {name: (forms or {}).get(name, "channels") for name in self.ranks}

    def _repr_html_(self) -> str:
        return tables.html(widths_table(self))

    def describe_split(self, name: str) -> str:
        """Returns words such as "rank 40 by axes" for a layer that is factored."""
        return f"rank {self.ranks[name]}{_FORM_WORDS[self.forms[name]]}"

    @classmethod
    def from_mask(cls, layers: Mapping[str, Axis | int], keep: np.ndarray) -> "Structure":
        """Returns what layers with these output channels keep of a mask over all channels."""
        masks = {
            name: keep[width.ids] if isinstance(width, Axis) else np.ones(width, bool)
            for name, width in layers.items()
        }
        return cls(
            kept={name: np.flatnonzero(mask).tolist() for name, mask in masks.items()},
            original={name: len(mask) for name, mask in masks.items()},
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Structure":
        """Reads a structure file."""
        return cls.decode(files.read_json(path), os.fspath(path))

    @classmethod
    def decode(cls, content: Any, origin: str) -> "Structure":
        """Checks the content of a structure file that came from `origin`."""
        if isinstance(content, dict) and all(type(each) is int for each in content.values()):
            raise MorphtoolsError(
                f"{origin} holds widths only, and does not say which channels were kept. Expected "
                "a file written by Structure.save."
            )
        try:
            found = _File.model_validate(content)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"])) or "the top level"
            cause = sentence(problem["msg"].removeprefix("Value error, "))
            raise MorphtoolsError(
                f"{origin} is not a structure file of version 1 or 2. At {place}: {cause}"
            ) from error
        return cls(
            {name: layer.kept for name, layer in found.layers.items()},
            {name: layer.original_width for name, layer in found.layers.items()},
            {name: split.rank for name, split in found.factored.items()},
            {name: split.form for name, split in found.factored.items()},
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a structure file, whole or not at all."""
        layers = {
            name: {"width": len(kept), "original_width": self.original[name], "kept": kept}
            for name, kept in self.kept.items()
        }
        content = {"format": FORMAT, "version": 1, "layers": layers}
        if self.ranks:
            splits = {n: {"rank": rank, "form": self.forms[n]} for n, rank in self.ranks.items()}
            content |= {"version": 2, "factored": splits}
        files.write_json(path, content)

    def to_mask(self, layers: Mapping[str, Axis | int], channels: ChannelMap) -> np.ndarray:
        """Returns the mask over a model's channels. Layers that are not named follow their ties.

        Raises:
            MorphtoolsError: The structure is not one that this model can take.
        """
        keep = np.ones(channels.count, bool)
        for name, indices in self.kept.items():
            if name not in layers:
                raise MorphtoolsError(
                    f"The structure names {name!r}, which is no convolution or dense layer of the "
                    f"model. {suggestion(name, layers)}"
                )
            axis = layers[name]
            size = full_size(axis)
            if size != self.original[name] or self[name] != len(indices):
                raise MorphtoolsError(
                    f"The structure keeps {len(indices)} of {self.original[name]} channels of "
                    f"{name!r}, but its width says {self[name]}, and the model has {size}."
                )
            if isinstance(axis, Axis):
                keep[np.delete(axis.ids, np.array(indices, int))] = False
        wanted = keep.copy()
        for group in channels.frozen:
            keep[channels.span(group)] = True
        for name, indices in Structure.from_mask(layers, keep).kept.items():
            if name in self and indices != self.kept[name]:
                raise MorphtoolsError(
                    f"The structure cannot be applied to {name!r}: "
                    f"{_conflict(layers[name], wanted, channels)}."
                )
        counts = channels.counts(keep)
        uneven = set(channels.families[counts != channels.balanced(counts)])
        for name, axis in layers.items():
            if isinstance(axis, Axis) and uneven.intersection(channels.families[[*axis.groups]]):
                raise MorphtoolsError(
                    f"The structure cannot be applied to {name!r}: it must keep equally many "
                    "channels in each group of a grouped convolution, and in each part of an equal "
                    "split."
                )
        return keep


def widths_table(structure: Structure) -> Table:
    """Returns each layer's width before and after, and the rank of each that is factored."""
    widths = tables.table("Layer", "Before", "After", *["Factored to"] * bool(structure.ranks))
    for name in {**structure, **structure.ranks}:
        row = [name, str(structure.original.get(name, "")), str(structure.get(name, ""))]
        widths.add_row(*row, *([structure.describe_split(name)] if name in structure.ranks else []))
    return widths


def _conflict(axis: Axis | int, wanted: np.ndarray, channels: ChannelMap) -> str:
    for group in axis.groups & channels.frozen.keys() if isinstance(axis, Axis) else ():
        if not wanted[channels.span(group)].all():
            return f"it removes channels that are {channels.frozen[group]}"
    return "it keeps channels that are tied to ones which it removes from another layer"
