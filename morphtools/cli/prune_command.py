"""Runs `prune`."""

import argparse
import math
import os

import tensorflow as tf

import morphtools
from morphtools._util import files
from morphtools.cli import example_source, inspect_commands
from morphtools.errors import MorphtoolsError, RebuildError
from morphtools.io import save
from morphtools.one_shot.validation import Validation
from morphtools.report import terminal
from morphtools.surgery import obstacles


def prune(arguments: argparse.Namespace) -> None:
    """Prunes a saved model, writes the result, and prints what changed."""
    budget = _budget(arguments)
    _check_outputs(arguments)
    structure = arguments.structure and morphtools.Structure.load(arguments.structure)
    model = inspect_commands.load(arguments)
    data, validation = None, example_source.Labelled()
    if arguments.data or arguments.validation_data:
        obstacles.check(model)
    if arguments.data:
        data = example_source.unlabelled(arguments.data, model, arguments.rescale)
    if arguments.validation_data:
        Validation.check_compiled(model)
        validation = example_source.labelled(arguments.validation_data, model, arguments.rescale)
    try:
        result = morphtools.prune(
            model,
            budget,
            data=data,
            validation_data=validation.data,
            max_drop=arguments.max_drop,
            metric=arguments.metric,
            log_dir=arguments.log_dir,
            round_to=arguments.round_to,
            min_width=arguments.min_width,
            structure=structure,
            threshold=arguments.threshold,
            **inspect_commands.analysis_arguments(arguments),
        )
    except RebuildError as error:
        if error.structure is None or arguments.out is not None:
            raise
        error.structure.save(arguments.save_structure)
    else:
        if arguments.out is not None:
            save.save(result.model, arguments.out)
        if arguments.save_structure is not None:
            result.structure.save(arguments.save_structure)
        terminal.print_result(result, arguments.cost, model.count_params())
    print(
        f"Wrote {' and '.join(map(str, filter(None, (arguments.out, arguments.save_structure))))}."
    )


def _budget(arguments: argparse.Namespace) -> dict[str, float | str] | None:
    given = [(cost or arguments.cost, amount) for cost, amount in arguments.budget or ()]
    if len(dict(given)) < len(given):
        raise MorphtoolsError(
            "--budget is given twice for one cost. For several costs, name them: "
            "--budget flops=0.5 --budget params=0.4."
        )
    return dict(given) or None


def _check_outputs(arguments: argparse.Namespace) -> None:
    if arguments.out is None and arguments.save_structure is None:
        raise MorphtoolsError("Say what to write, with --out, --save_structure or both.")
    if arguments.out is not None and not str(arguments.out).endswith(save.SUFFIXES):
        raise MorphtoolsError(f"--out must end in .keras or .h5, found {arguments.out}.")
    if not 0 < arguments.rescale < math.inf:
        raise MorphtoolsError(f"--rescale must be above 0, found {arguments.rescale}.")
    inputs = arguments.model, arguments.structure, arguments.data, arguments.validation_data
    taken = {files.canonical(each) for each in inputs if each}
    for path in filter(None, (arguments.out, arguments.save_structure)):
        if files.canonical(path) in taken:
            raise MorphtoolsError(f"{path} is named twice, and would be lost. Choose another name.")
        taken.add(files.canonical(path))
        if tf.io.gfile.exists(path) and not arguments.overwrite:
            raise MorphtoolsError(f"{path} exists. Choose another name, or pass --overwrite.")
        files.check_writable(os.path.dirname(path) or ".")
