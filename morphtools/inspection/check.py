"""Checks whether a model suits a target."""

import os
import pathlib
from typing import Any

from morphtools.errors import MorphtoolsError, check_count, suggestion
from morphtools.graph import adapters
from morphtools.inspection import accelerator, prunable, tpu
from morphtools.inspection.report import Report
from morphtools.options import parse_options

_BUILT_IN = ("prunable", "tpu")


def check(
    model: Any,
    target: str | os.PathLike[str] = "tpu",
    input_shape: Any = None,
    *,
    batch_size: int | None = None,
    training: bool = False,
    score: str = "gamma",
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
        score: For "prunable", as for `prune`, like `cost` and the options.
    """
    parsed = parse_options(options, score, cost)
    if batch_size is not None:
        check_count("batch_size", batch_size)
    name = os.fspath(target)
    if name.lower() == "prunable":
        return prunable.report(model, adapters.flatten(model, input_shape), score, cost, parsed)
    if name.lower() == "tpu":
        graph = adapters.flatten(model, input_shape, training)
        batch_size = batch_size or (graph.batch_size if graph.batch_size > 1 else None)
        note = "Op support is from XLA's kernel registry. Nothing was compiled for a TPU."
        return Report(graph.name, "tpu", tuple(tpu.problems(graph, batch_size)), notes=(note,))
    path = pathlib.Path(name).expanduser()
    if not path.suffix and not path.exists():
        raise MorphtoolsError(
            f"Unknown target {name!r}. {suggestion(name, _BUILT_IN)} Or name a YAML file."
        )
    described = accelerator.read_target(path)
    return accelerator.report(adapters.flatten(model, input_shape), described)
