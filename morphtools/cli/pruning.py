"""Runs `prune` and `explain`."""

import argparse
from typing import Any

import morphtools
from morphtools.errors import MorphtoolsError
from morphtools.graph import saving
from morphtools.report import tables


def prune(arguments: argparse.Namespace) -> None:
    """Prunes a saved model, writes the result, and prints what changed."""
    budget = _budget(arguments)
    _check_outputs(arguments)
    structure = arguments.structure and morphtools.Structure.load(arguments.structure)
    model = morphtools.load(arguments.model)
    result = morphtools.prune(
        model,
        budget,
        round_to=arguments.round_to,
        min_width=arguments.min_width,
        structure=structure,
        threshold=arguments.threshold,
        **_shared_arguments(arguments),
    )
    saving.save(result.model, arguments.out)
    if arguments.save_structure is not None:
        result.structure.save(arguments.save_structure)
    tables.print_cut(result, arguments.cost, model.count_params())
    print(f"Wrote {arguments.out}.")


def explain(arguments: argparse.Namespace) -> None:
    """Prints an explanation."""
    model = morphtools.load(arguments.model)
    print(
        morphtools.explain(model, arguments.layer, arguments.other, **_shared_arguments(arguments))
    )


def _shared_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    names = "score", "cost", "hardware", "inference_batch", "keep", "input_shape"
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _budget(arguments: argparse.Namespace) -> dict[str, float] | None:
    given = [(cost or arguments.cost, amount) for cost, amount in arguments.budget or ()]
    if len(dict(given)) < len(given):
        raise MorphtoolsError(
            "--budget is given twice for one cost. For several costs, name them: "
            "--budget flops=0.5 --budget params=0.4."
        )
    return dict(given) or None


def _check_outputs(arguments: argparse.Namespace) -> None:
    if arguments.out.suffix not in saving.SUFFIXES:
        raise MorphtoolsError(f"--out must end in .keras or .h5, found {arguments.out}.")
    taken = {each.resolve() for each in (arguments.model, arguments.structure) if each}
    for path in filter(None, (arguments.out, arguments.save_structure)):
        if path.resolve() in taken:
            raise MorphtoolsError(f"{path} is named twice, and would be lost. Choose another name.")
        taken.add(path.resolve())
        if path.exists() and not arguments.overwrite:
            raise MorphtoolsError(f"{path} exists. Choose another name, or pass --overwrite.")
        path.parent.mkdir(parents=True, exist_ok=True)
