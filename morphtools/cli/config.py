"""The run config: what `morphtools shrink` is told to do."""

import dataclasses
import os
import pathlib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic

from morphtools._util import amounts, files
from morphtools._util.files import Location
from morphtools._util.yaml_settings import Count, keyword, listed, read_settings, validate
from morphtools.selection.target import Target

VERSION = 1

_FUNCTION = re.compile(r"(?P<module>[^\W\d]\w*(\.[^\W\d]\w*)*):(?P<name>[^\W\d]\w*)")


@dataclasses.dataclass(frozen=True)
class Function:
    """A `module:function` of the user's, and a folder in which to look for the module first."""

    module: str
    name: str
    folder: pathlib.Path

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"


def _path(value: object, info: pydantic.ValidationInfo | None) -> Location:
    if not isinstance(value, str | pathlib.Path):
        raise ValueError(f"expected a path, found {value!r}")
    path, folder = files.location(value), _folder(info)
    if isinstance(path, str) or path.is_absolute():
        return path
    return f"{folder}/{path}" if isinstance(folder, str) else folder / path


def _function(value: object, info: pydantic.ValidationInfo | None) -> Function | None:
    match = _FUNCTION.fullmatch(value) if isinstance(value, str) else None
    return Function(match["module"], match["name"], pathlib.Path(_folder(info))) if match else None


def read_source(value: object, info: pydantic.ValidationInfo | None) -> Function | Location:
    """Reads a path or a `module:function`. `info` is None for a flag."""
    source = _function(value, info) or _path(value, info)
    if isinstance(source, pathlib.Path) and not source.exists():
        raise ValueError(f"expected a path or module:function, but {source} does not exist")
    return source


def read_runtime(value: object, info: pydantic.ValidationInfo | None) -> Function | str | None:
    """Reads the name of a runtime, or a `module:function`."""
    if not isinstance(value, str | None):
        raise ValueError(f"expected litert, tensorflow or module:function, found {value!r}")
    return _function(value, info) or keyword(value)


def _budget(value: object) -> float | str:
    amount = amounts.budget(value)
    return amount if isinstance(amount, str) else _POSITIVE.validate_python(amount)


def _folder(info: pydantic.ValidationInfo | None) -> Location:
    return info.context["folder"] if info and info.context else pathlib.Path()


Source = Annotated[Function | Location, pydantic.PlainValidator(read_source)]
_Method = Literal["saliency", "regularizer", "refit"]
_Precision = Literal["float32", "mixed_bfloat16"]
Keyword = Annotated[str, pydantic.BeforeValidator(keyword)]
Names = Annotated[list[str] | None, pydantic.BeforeValidator(listed)]
_AS_NUMBER = pydantic.BeforeValidator(amounts.number)
Number = Annotated[float, _AS_NUMBER]
Positive = Annotated[Number, pydantic.Field(gt=0)]
_POSITIVE = pydantic.TypeAdapter(Positive)


class RunConfig(pydantic.BaseModel):
    """Every key of a run config. docs/command.md explains them."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)

    version: Count = VERSION
    model: Source
    data: Source
    budget: Annotated[float | str, pydantic.PlainValidator(_budget)]
    out: Annotated[Location, pydantic.PlainValidator(_path)]
    epochs: Count = 3
    batch_size: Count = 64
    steps_per_epoch: Count | None = None
    learning_rate: Positive | None = None
    round_to: Count = Target.round_to
    min_width: Count = Target.min_width
    factor: bool | None = Target.factor
    cost: Keyword = Target.cost
    score: Keyword | None = None
    method: Annotated[_Method | None, pydantic.BeforeValidator(keyword)] = None
    distill: bool | None = None
    l1_fraction: Number | None = None
    hardware: str | None = None
    inference_batch: Count | None = None
    runtime: Annotated[Function | str | None, pydantic.PlainValidator(read_runtime)] = None
    threads: Count | None = None
    xla: bool | None = None
    keep: Names = None
    tie: list[list[str]] | None = None
    input_boundary: Names = None
    output_boundary: Names = None
    loss: Keyword | None = None
    from_logits: bool | None = None
    metrics: Annotated[list[Keyword] | None, pydantic.BeforeValidator(listed)] = None
    rescale: Positive = 1.0
    validation_split: Annotated[Number, pydantic.Field(ge=0, lt=1)] = 0.0
    trust: bool = False
    tpu: str | None = None
    zone: str | None = None
    project: str | None = None
    devices: Names = None
    precision: Annotated[_Precision | None, pydantic.BeforeValidator(keyword)] = None
    steps_per_call: Count = 32
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**31), _AS_NUMBER] = 0

    @pydantic.field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version > VERSION:
            raise ValueError(f"this morphtools reads up to {VERSION}, found {version}. Upgrade it")
        return version

    def resolved(self) -> dict[str, Any]:
        """Returns every key with its value as JSON takes it, and local paths in full."""

        def plain(value: object) -> object:
            if isinstance(value, pathlib.Path):
                return os.path.abspath(value)
            return str(value) if isinstance(value, Function) else value

        return {key: plain(value) for key, value in self}


def read_config(path: Location, flags: Mapping[str, Any] | None = None) -> RunConfig:
    """Reads and checks a run config, with `flags` in place of its own values.

    Paths in the file are relative to the file, and those of flags to the current folder.

    Raises:
        MorphtoolsError: Lists every key that is wrong.
    """
    settings = {"out": f"runs/{pathlib.Path(path).stem}"} | read_settings(path)
    flags = {key: _from_here(key, value) for key, value in (flags or {}).items()}
    what = f"run config with {', '.join(f'--{key}' for key in flags)}" if flags else "run config"
    return validate(RunConfig, settings | flags, path, what)


def _from_here(key: str, value: Any) -> Any:
    is_path = key == "out" or (key in ("model", "data") and not _FUNCTION.fullmatch(value))
    return (
        os.path.abspath(files.location(value)) if is_path and not files.is_remote(value) else value
    )
