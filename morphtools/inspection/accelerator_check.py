"""Checks a model against a YAML description of an accelerator."""

import collections
import pathlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import pydantic

from morphtools._util import yaml_settings
from morphtools._util.yaml_settings import Count
from morphtools.graph.flat import FlatGraph
from morphtools.inspection import accelerator_steps as stepping
from morphtools.inspection.accelerator_steps import Step
from morphtools.inspection.patterns import Pattern, known_kind
from morphtools.inspection.problems import ERROR, Block, Problem, Report

VERSION = 1

_Listed = pydantic.BeforeValidator(yaml_settings.listed)
_Patterns = dict[str, Annotated[Pattern, pydantic.PlainValidator(Pattern.parse)]]


class Target(pydantic.BaseModel, extra="forbid"):
    """Every key of a target file. docs/profile_and_check.md explains them."""

    version: Annotated[int, pydantic.Field(ge=1, le=VERSION)] = VERSION
    name: str
    max_inputs: Count | None = None
    max_outputs: Count | None = None
    input_ranks: Annotated[list[Count] | None, _Listed] = None
    data_format: Annotated[
        Literal["channels_first", "channels_last"] | None,
        pydantic.BeforeValidator(yaml_settings.keyword),
    ] = None
    branches: bool = True
    skip: Annotated[list[Annotated[str, pydantic.PlainValidator(known_kind)]], _Listed] = []
    blocks: _Patterns = {}
    first_blocks: _Patterns = {}


def read_target(path: pathlib.Path | str) -> Target:
    """Reads and checks a target file."""
    settings = {"name": pathlib.Path(path).stem} | yaml_settings.read_settings(path)
    return yaml_settings.validate(Target, settings, path, "check target")


def report(graph: FlatGraph, target: Target) -> Report:
    """Checks the model's ends, its layout, its branches and its blocks."""
    steps, last = _without(target.skip, *stepping.find(graph))
    readers = collections.Counter([*(source for step in steps for source in step.sources), *last])
    problems = list(_ends(graph, target))
    for step in steps:
        has_layout = "conv" in step.kind or step.kind in ("avg_pool", "max_pool")
        layout = "channels_first" if step.is_channels_first else "channels_last"
        if has_layout and target.data_format not in (None, layout):
            remedy = f"Build it with data_format={target.data_format!r}."
            problems.append(Problem(ERROR, step.layer, f"It works on {layout} data.", remedy))
        if not target.branches and (readers[step] > 1 or len(step.sources) > 1):
            cause = "Branches join here" if len(step.sources) > 1 else "The model forks after it"
            cause += ", and the target has no branches."
            problems.append(
                Problem(ERROR, step.layer, cause, "Make the model one chain of layers.")
            )

    images = _image_inputs(graph, steps, target)
    blocks = []
    for chain in _chains(steps, readers):
        is_first = bool(target.first_blocks) and any(s in images for s in chain[0].sources)
        if patterns := target.first_blocks if is_first else target.blocks:
            blocks.append(block := _match(chain, patterns))
            if not block.matched:
                which = "for a first block on 1 or 3 channels" if is_first else "of the target"
                cause = f"Its block `{' '.join(block.steps)}` matches no pattern {which}."
                remedy = f"The nearest is {block.pattern}: `{patterns[block.pattern].text}`."
                problems.append(Problem(ERROR, chain[0].layer, cause, remedy))
    return Report(graph.name, target.name, tuple(dict.fromkeys(problems)), tuple(blocks))


def _without(
    skip: Sequence[str], steps: list[Step], last: list[Step]
) -> tuple[list[Step], list[Step]]:
    """Takes out the steps to skip, and connects their readers to their sources."""
    stand_in: dict[Step, Step] = {}
    for step in steps:
        step.sources = [stand_in.get(source, source) for source in step.sources]
        if step.kind in skip and len(step.sources) == 1:
            stand_in[step] = step.sources[0]
    return [s for s in steps if s not in stand_in], [stand_in.get(s, s) for s in last]


def _ends(graph: FlatGraph, target: Target) -> Iterator[Problem]:
    limits = (target.max_inputs, target.max_outputs)
    for word, values, most in zip(("inputs", "outputs"), graph.ends, limits, strict=True):
        if most is not None and len(values) > most:
            cause = f"It has {len(values)} {word}, and the target takes at most {most}."
            yield Problem(ERROR, "", cause, f"Concatenate the {word}, or split the model.")
    for value in graph.ends[0]:
        if target.input_ranks and (rank := len(value.shape or ())) not in target.input_ranks:
            ranks = " or ".join(map(str, target.input_ranks))
            cause = f"This input has rank {rank} with its batch axis, and the target takes {ranks}."
            yield Problem(ERROR, value.node.op.name, cause, "Reshape the data before the model.")


def _image_inputs(graph: FlatGraph, steps: Sequence[Step], target: Target) -> set[Step]:
    """Returns the inputs with 1 or 3 channels."""
    axis = 1 if target.data_format == "channels_first" else -1
    shapes = [node.outputs[0].shape or () for node in graph.nodes if node.type == "Input"]
    inputs = zip((step for step in steps if step.kind == "input"), shapes, strict=True)
    return {step for step, shape in inputs if len(shape) > 2 and shape[axis] in (1, 3)}


def _chains(steps: Sequence[Step], readers: collections.Counter[Step]) -> list[list[Step]]:
    """Splits the steps into blocks: a new one starts at each layer with weights, join and fork."""
    chains: list[list[Step]] = []
    chain_of: dict[Step, list[Step]] = {}
    for step in steps:
        if step.kind == "input":
            continue
        source = step.sources[0] if len(step.sources) == 1 else None
        if source in chain_of and readers[source] == 1 and step.kind not in stepping.LAYERS:
            chain_of[step] = chain_of[source]
        else:
            chains.append(chain_of.setdefault(step, []))
        chain_of[step].append(step)
    return chains


def _match(chain: Sequence[Step], patterns: dict[str, Pattern]) -> Block:
    kinds = tuple(step.kind for step in chain)
    distances = {name: pattern.distance(kinds) for name, pattern in patterns.items()}
    name = min(
        patterns,
        key=lambda n: (distances[n] > 0, not patterns[n].starts_with(kinds[0]), distances[n]),
    )
    layers = tuple(dict.fromkeys(step.layer for step in chain))
    return Block(layers, kinds, name, matched=not distances[name])
