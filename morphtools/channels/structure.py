"""The widths that a model's layers keep, and the file that stores them."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from rich.table import Table
from rich.text import Text

from morphtools._util import files, tables
from morphtools.channels.channel_map import Axis, ChannelMap, full_size
from morphtools.errors import MorphtoolsError, sentence, suggestion

FORMAT = "morphtools.structure"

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
            lowered[name] = value.lower() if name == "format" and isinstance(value, str) else value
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


class _File(_Section):
    format: Literal["morphtools.structure"]
    version: Literal[1]
    layers: dict[str, _Layer]


class Structure(dict[str, int]):
    """A dict from the name of each convolution or dense layer to the channels that it keeps.

    A layer inside a nested model is named "model/layer".

    Attributes:
        kept: For each layer, the indices of the output channels that it keeps.
        original: For each layer, its width before pruning.
    """

    def __init__(self, kept: Mapping[str, Sequence[int]], original: Mapping[str, int]) -> None:
        super().__init__({name: len(indices) for name, indices in kept.items()})
        self.kept = {name: tuple(sorted(indices)) for name, indices in kept.items()}
        self.original = dict(original)

    def _repr_html_(self) -> str:
        return tables.html(widths_table(self))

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
            layers = _File.model_validate(content).layers
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"])) or "the top level"
            cause = sentence(problem["msg"].removeprefix("Value error, "))
            raise MorphtoolsError(
                f"{origin} is not a structure file of version 1. At {place}: {cause}"
            ) from error
        kept = {name: layer.kept for name, layer in layers.items()}
        return cls(kept, {name: layer.original_width for name, layer in layers.items()})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a structure file, whole or not at all."""
        layers = {
            name: {"width": len(kept), "original_width": self.original[name], "kept": kept}
            for name, kept in self.kept.items()
        }
        files.write_json(path, {"format": FORMAT, "version": 1, "layers": layers})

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
    """Returns each layer's width before and after."""
    widths = tables.table("Layer", "Before", "After")
    for name, width in structure.items():
        widths.add_row(Text(name), str(structure.original[name]), str(width))
    return widths


def _conflict(axis: Axis | int, wanted: np.ndarray, channels: ChannelMap) -> str:
    for group in axis.groups & channels.frozen.keys() if isinstance(axis, Axis) else ():
        if not wanted[channels.span(group)].all():
            return f"it removes channels that are {channels.frozen[group]}"
    return "it keeps channels that are tied to ones which it removes from another layer"
