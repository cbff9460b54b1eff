"""The run config: what `morphtools shrink` is told to do."""

import dataclasses
import os
import pathlib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic

from morphtools._util import amounts, files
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


def _path(value: Any, info: pydantic.ValidationInfo | None) -> pathlib.Path | str:
    if not isinstance(value, str | pathlib.Path):
        raise ValueError(f"expected a path, found {value!r}")
    if files.is_remote(value):
        return str(value)  # A Path would mangle a bucket's name.
    path, folder = pathlib.Path(value).expanduser(), _folder(info)
    if isinstance(folder, str):
        return path if path.is_absolute() else f"{folder}/{path}"
    return folder / path


def _source(value: Any, info: pydantic.ValidationInfo | None) -> Function | pathlib.Path | str:
    match = _FUNCTION.fullmatch(value) if isinstance(value, str) else None
    if match:
        return Function(match["module"], match["name"], pathlib.Path(_folder(info)))
    path = _path(value, info)
    if isinstance(path, pathlib.Path) and not path.exists():
        raise ValueError(f"expected a path or module:function, but {path} does not exist")
    return path


def read_source(value: str) -> Function | pathlib.Path | str:
    """Reads a flag that is a path or a `module:function`."""
    return _source(value, None)


def read_runtime(value: Any, info: pydantic.ValidationInfo | None = None) -> Function | str | None:
    """Reads the name of a runtime, or a `module:function`."""
    if match := _FUNCTION.fullmatch(value) if isinstance(value, str) else None:
        return Function(match["module"], match["name"], pathlib.Path(_folder(info)))
    if not isinstance(value, str | None):
        raise ValueError(f"expected litert, tensorflow or module:function, found {value!r}")
    return keyword(value)


def _budget(value: Any) -> float | str:
    amount = amounts.budget(value)
    return amount if isinstance(amount, str) else _POSITIVE.validate_python(amount)


def _folder(info: pydantic.ValidationInfo | None) -> pathlib.Path | str:
    return info.context["folder"] if info and info.context else pathlib.Path()


Source = Annotated[Function | pathlib.Path | str, pydantic.PlainValidator(_source)]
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
    out: Annotated[pathlib.Path | str, pydantic.PlainValidator(_path)]
    epochs: Count = 3
    batch_size: Count = 64
    steps_per_epoch: Count | None = None
    learning_rate: Positive | None = None
    round_to: Count = Target.round_to
    min_width: Count = Target.min_width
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

        def plain(value: Any) -> Any:
            if isinstance(value, pathlib.Path):
                return os.path.abspath(value)
            return str(value) if isinstance(value, Function) else value

        return {key: plain(value) for key, value in self}


def read_config(path: pathlib.Path | str, flags: Mapping[str, Any] | None = None) -> RunConfig:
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
        os.path.abspath(os.path.expanduser(value))
        if is_path and not files.is_remote(value)
        else value
    )
