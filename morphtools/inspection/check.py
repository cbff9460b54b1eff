"""Checks whether a model suits a target."""

import os
import pathlib
from typing import Any

from morphtools._util import files
from morphtools.cloud import compiler
from morphtools.cloud.model_step import compile_model
from morphtools.costs.hardware import chip_name
from morphtools.errors import MorphtoolsError, check_count, suggestion
from morphtools.frontend import dispatch
from morphtools.inspection import accelerator_check, prunable_check, tpu_check
from morphtools.inspection.problems import ERROR, Problem, Report
from morphtools.options import parse_options

_BUILT_IN = ("prunable", "tpu")
_SMALLEST_BATCH = 8


def check(
    model: Any,
    target: str | os.PathLike[str] = "tpu",
    input_shape: Any = None,
    *,
    batch_size: int | None = None,
    training: bool = False,
    chip: str | None = "v5e",
    score: str | None = None,
    cost: str = "flops",
    **options: Any,
) -> Report:
    """Lists every problem that a model has with a target, each with its layer, cause and remedy.

    Args:
        model: Anything that `load` returns, or that `Regularizer` takes.
        target: "tpu", "prunable", or a YAML file that describes an accelerator.
        input_shape: The shape of one example, where the model leaves a size open.
        batch_size: For "tpu", the batch on one core, where the model does not fix it.
        training: For "tpu", whether to check a Keras model's forward pass in training.
        chip: For "tpu", what to compile for if the `compile` extra is installed. None skips that.
        score: For "prunable", as for `prune`, like `cost` and the options.
    """
    parsed = parse_options(options, score, cost)
    if batch_size is not None:
        check_count("batch_size", batch_size)
    name = os.fspath(target)
    if name.lower() == "prunable":
        graph = dispatch.flatten(model, input_shape)
        return prunable_check.report(model, graph, score, cost, parsed)
    if name.lower() == "tpu":
        return _for_tpu(model, input_shape, batch_size, training, chip)
    path = pathlib.Path(name).expanduser()
    if not path.suffix and not path.exists():
        raise MorphtoolsError(
            f"Unknown target {name!r}. {suggestion(name, _BUILT_IN)} Or name a YAML file."
        )
    described = accelerator_check.read_target(name if files.is_remote(name) else path)
    return accelerator_check.report(dispatch.flatten(model, input_shape), described)


def _for_tpu(
    model: Any, input_shape: Any, batch_size: int | None, training: bool, chip: str | None
) -> Report:
    chip = chip and chip_name(chip)
    graph = dispatch.flatten(model, input_shape, training)
    batch_size = batch_size or (graph.batch_size if graph.batch_size > 1 else None)
    problems = tpu_check.problems(graph, batch_size)
    note = "Op support is from XLA's kernel registry. Nothing was compiled for a TPU."
    # The compiler stops at its first problem, so it comes in once the others are gone.
    if chip and callable(model) and all(each.severity != ERROR for each in problems):
        if compiler.is_installed():
            batch_size = batch_size or _SMALLEST_BATCH
            train = training and bool(graph.weights)
            compiled = compile_model(model, chip, batch_size, train=train, input_shape=input_shape)
            outcome = compiled if compiled.ok else ""
            note = f"The TPU compiler was run at batch {batch_size}. {outcome}"
            if not compiled.ok:
                remedy = "Lower the batch size." if compiled.compiles else "Replace what it names."
                problems.append(Problem(ERROR, "", str(compiled).partition("\n")[0], remedy))
        else:
            note += ' For that: pip install "morphtools[compile]".'
    return Report(graph.name, "tpu", tuple(problems), notes=(note.strip(),))
