"""Runs `prune`."""

import argparse
import math
import os
from collections.abc import Mapping

import morphtools
from morphtools._util import files
from morphtools.cli import data_source, inspect_commands
from morphtools.errors import MorphtoolsError, RebuildError, printable
from morphtools.io import save
from morphtools.report.result import print_result
from morphtools.selection.target import BYTES
from morphtools.shipping.packer import KINDS
from morphtools.surgery import obstacles


def prune(arguments: argparse.Namespace) -> None:
    """Prunes a saved model, writes the result, and prints what changed."""
    budget = _budget(arguments)
    _check_outputs(arguments)
    file_format = _file_format(arguments, budget)
    structure = arguments.structure and morphtools.Structure.load(arguments.structure)
    model = inspect_commands.load(arguments)
    data, validation = None, None
    if arguments.data or arguments.validation_data:
        obstacles.check(model)
    if arguments.data:
        data = data_source.unlabelled(arguments.data, model, arguments.rescale)
    if arguments.validation_data:
        validation = data_source.held_out(arguments.validation_data, model, arguments.rescale)
    try:
        result = morphtools.prune(
            model,
            budget,
            data=data,
            validation_data=validation,
            max_drop=arguments.max_drop,
            metric=arguments.metric,
            quantize=arguments.quantize,
            file_format=file_format,
            uniform=arguments.uniform,
            log_dir=arguments.log_dir,
            round_to=arguments.round_to,
            min_width=arguments.min_width,
            factor=not arguments.no_factor,
            structure=structure,
            threshold=arguments.threshold,
            **inspect_commands.analysis_arguments(arguments),
        )
    except RebuildError as error:
        if error.structure is None or arguments.out is not None:
            raise
        error.structure.save(arguments.save_structure)
    else:
        exported = result.export(arguments.out) if file_format else None
        if arguments.out is not None and not exported:
            save.save(result.model, arguments.out)
        if arguments.save_structure is not None:
            result.structure.save(arguments.save_structure)
        print_result(result)
        if exported:
            print(exported)
    written = filter(None, (arguments.out, arguments.save_structure))
    print(f"Wrote {' and '.join(map(printable, written))}.")


def _budget(arguments: argparse.Namespace) -> dict[str, float | str] | None:
    given = [(cost or arguments.cost, amount) for cost, amount in arguments.budget or ()]
    if len(dict(given)) < len(given):
        raise MorphtoolsError(
            "--budget is given twice for one cost. For several costs, name them: "
            "--budget flops=0.5 --budget params=0.4."
        )
    return dict(given) or None


def _file_format(arguments: argparse.Namespace, budget: Mapping[str, object] | None) -> str | None:
    """Returns the suffix of --out, unless the model is only to be saved."""
    suffix = os.path.splitext(arguments.out or "")[1]
    is_measured = arguments.quantize or BYTES in (budget or [arguments.cost])
    if is_measured and suffix == ".h5":
        raise MorphtoolsError(
            f"--quantize and --cost bytes are for an exported file, which {arguments.out} is not. "
            "Let --out end in .tflite or .onnx."
        )
    return suffix if suffix and (is_measured or suffix not in save.SUFFIXES) else None


def _check_outputs(arguments: argparse.Namespace) -> None:
    if arguments.out is None and arguments.save_structure is None:
        raise MorphtoolsError("Say what to write, with --out, --save_structure or both.")
    if arguments.out is not None and not str(arguments.out).endswith((*KINDS, *save.SUFFIXES)):
        raise MorphtoolsError(
            f"--out must end in .tflite, .onnx, .keras or .h5, found {arguments.out}."
        )
    if not 0 < arguments.rescale < math.inf:
        raise MorphtoolsError(f"--rescale must be above 0, found {arguments.rescale}.")
    inputs = arguments.model, arguments.structure, arguments.data, arguments.validation_data
    taken = {files.canonical(each) for each in inputs if each}
    for path in filter(None, (arguments.out, arguments.save_structure)):
        if files.canonical(path) in taken:
            raise MorphtoolsError(f"{path} is named twice, and would be lost. Choose another name.")
        taken.add(files.canonical(path))
        if files.exists(path) and not arguments.overwrite:
            raise MorphtoolsError(f"{path} exists. Choose another name, or pass --overwrite.")
        files.check_writable(os.path.dirname(path) or ".")
