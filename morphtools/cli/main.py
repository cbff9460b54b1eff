"""The command line. Nothing here imports TensorFlow before the arguments are known to be good."""

import argparse
import io
import json
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType

from morphtools.cli import quiet_import
from morphtools.cli.arguments import OVERRIDES, parser
from morphtools.cli.config import read_config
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
    signal.signal(signal.SIGTERM, _terminate)
    warnings.formatwarning = lambda message, *_, **__: f"morphtools: warning: {message}\n"
    sys.exit(main(sys.argv[1:]))


def _terminate(number: int, frame: object) -> None:
    print("morphtools: terminated", file=sys.stderr)
    sys.exit(128 + number)


def main(argv: Sequence[str]) -> int:
    """Runs one command, and returns its exit status."""
    arguments = parser().parse_args(argv)
    try:
        return _COMMANDS[arguments.command](arguments) or 0
    except (MorphtoolsError, OSError) as error:
        print(f"morphtools: error: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("morphtools: interrupted", file=sys.stderr)
        return INTERRUPTED


def _demo(arguments: argparse.Namespace) -> None:
    _loaded("shrink_command").demo(arguments.out, arguments.overwrite)


def _shrink(arguments: argparse.Namespace) -> None:
    flags = {key: value for key in OVERRIDES if (value := getattr(arguments, key)) is not None}
    config = read_config(arguments.config, flags)
    if arguments.dry_run:
        print(json.dumps(config.resolved(), indent=2), flush=True)

    runs = _loaded("shrink_command")
    if arguments.dry_run:
        runs.dry_run(config, arguments.overwrite, arguments.config)
    else:
        runs.shrink(config, arguments.overwrite, arguments.config)


def _loaded(module: str) -> ModuleType:
    """Imports the module of a command, and TensorFlow with it."""
    quiet_import.import_tensorflow()
    return import_module(f"morphtools.cli.{module}")


def _from(module: str, name: str) -> _Command:
    return lambda arguments: getattr(_loaded(module), name)(arguments)


_COMMANDS: dict[str, _Command] = {
    "demo": _demo,
    "shrink": _shrink,
    "prune": _from("prune_command", "prune"),
    "explain": _from("inspect_commands", "explain"),
    "profile": _from("inspect_commands", "profile"),
    "tpu": _from("tpu_command", "run"),
    "check": _from("inspect_commands", "check"),
}
