"""Runs `profile`, `check` and `explain`."""

import argparse
import json
import pathlib
from typing import Any

import morphtools
from morphtools.cli import user_functions
from morphtools.errors import printable

PROBLEMS_FOUND = 1


def load(arguments: argparse.Namespace, path: pathlib.Path | str | None = None) -> Any:
    """Loads the command's model, or another with the same flags."""
    return morphtools.load(
        path or arguments.model, signature=arguments.signature, trust=arguments.trust
    )


def analysis_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the flags that say how to score and cost a model, as keyword arguments."""
    names = "score", "cost", "hardware", "inference_batch", "keep", "input_shape"
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    return given | _runtime_arguments(arguments)


def _runtime_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    runtime = arguments.runtime and user_functions.runtime(arguments.runtime)
    given = {"runtime": runtime, "threads": arguments.threads, "xla": arguments.xla}
    return {name: value for name, value in given.items() if value is not None}


def profile(arguments: argparse.Namespace) -> None:
    """Prints a profile, or two side by side."""
    first, *others = (
        morphtools.profile(
            load(arguments, path),
            arguments.input_shape,
            hardware=arguments.hardware,
            batch_size=arguments.batch_size,
            **_runtime_arguments(arguments),
        )
        for path in filter(None, (arguments.model, arguments.compare))
    )
    if arguments.json:
        other = {"other": others[0].to_dict()} if others else {}
        print(json.dumps(first.to_dict() | other, indent=2))
    elif others:
        print(printable(f"A is {arguments.model}, and B is {arguments.compare}."), end="\n\n")
        print(first.beside(others[0]))
    else:
        print(first)


def check(arguments: argparse.Namespace) -> int:
    """Prints a report, and returns the exit status."""
    report = morphtools.check(
        load(arguments),
        arguments.target,
        batch_size=arguments.batch_size,
        training=arguments.train,
        chip=None if arguments.chip.lower() == "none" else arguments.chip,
        **analysis_arguments(arguments),
    )
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    return PROBLEMS_FOUND if not report.ok or (arguments.strict and report.problems) else 0


def explain(arguments: argparse.Namespace) -> None:
    """Prints why a layer is frozen, or why two are tied."""
    layers = arguments.layer, arguments.other
    print(morphtools.explain(load(arguments), *layers, **analysis_arguments(arguments)))
