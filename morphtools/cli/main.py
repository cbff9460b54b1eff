"""The command line. Nothing here imports TensorFlow before the arguments are known to be good."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

from morphtools.cli.arguments import parser
from morphtools.errors import MorphtoolsError

BAD_INPUT = 2
INTERRUPTED = 130

# Returns the exit status, or None for 0.
_Command = Callable[[argparse.Namespace], int | None]


def run() -> None:
    """The entry point of the `morphtools` command."""
    # A layer's name, or a table's rule, must not stop a run on a terminal that knows only ASCII.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    sys.exit(main(sys.argv[1:]))


def main(argv: Sequence[str]) -> int:
    """Runs one command, and returns its exit status."""
    arguments = parser().parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        return _COMMANDS[arguments.command](arguments) or 0
    except (MorphtoolsError, OSError) as error:
        print(f"morphtools: error: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("morphtools: interrupted", file=sys.stderr)
        return INTERRUPTED


def _demo(arguments: argparse.Namespace) -> None:
    from morphtools.cli import runs

    runs.demo(arguments.out, arguments.overwrite)


def _shrink(arguments: argparse.Namespace) -> None:
    from morphtools.cli.config import read_config

    config = read_config(arguments.config)
    if arguments.out is not None:
        config = config.model_copy(update={"out": arguments.out})

    from morphtools.cli import runs

    runs.shrink(config, arguments.overwrite)


def _from(module: str, name: str) -> _Command:
    return lambda arguments: getattr(import_module(f"morphtools.cli.{module}"), name)(arguments)


_COMMANDS: dict[str, _Command] = {
    "demo": _demo,
    "shrink": _shrink,
    "prune": _from("pruning", "prune"),
    "explain": _from("inspecting", "explain"),
    "profile": _from("inspecting", "profile"),
    "tpu": _from("tpu", "run"),
    "check": _from("inspecting", "check"),
}
