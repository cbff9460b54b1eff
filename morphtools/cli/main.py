"""The command line. Nothing here imports TensorFlow before the arguments are known to be good."""

import argparse
import io
import json
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from morphtools.cli import messages, quiet_import
from morphtools.cli.arguments import OVERRIDES, parser
from morphtools.cli.config import read_config
from morphtools.errors import MorphtoolsError

BAD_INPUT = 2
INTERRUPTED = 130


def run() -> None:
    """The entry point of the `morphtools` command."""
    # A layer's name, or a table's rule, must not stop a run on a terminal that knows only ASCII.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    signal.signal(signal.SIGTERM, _terminate)
    sys.exit(main(sys.argv[1:]))


def _terminate(number: int, frame: object) -> None:
    print("morphtools: terminated", file=sys.stderr)
    sys.exit(128 + number)


def main(argv: Sequence[str]) -> int:
    """Runs one command, and returns its exit status."""
    arguments = parser().parse_args(argv)
    try:
        with messages.showing_warnings(vars(arguments)):
            return _dispatch(arguments) or 0
    except (MorphtoolsError, OSError) as error:
        messages.say("error", error, vars(arguments))
        return BAD_INPUT
    except KeyboardInterrupt:
        print("morphtools: interrupted", file=sys.stderr)
        return INTERRUPTED


def _dispatch(arguments: argparse.Namespace) -> int | None:
    quiet_import.leave_jax(arguments)
    match arguments.command:
        case "demo":
            return _imported("shrink_command").demo(arguments.out, arguments.overwrite)
        case "prune":
            return _imported("prune_command").prune(arguments)
        case "tpu":
            return _imported("tpu_command").run(arguments)
        case "check" | "explain" | "profile" as name:
            return getattr(_imported("inspect_commands"), name)(arguments)
    flags = {key: value for key in OVERRIDES if (value := getattr(arguments, key)) is not None}
    config = read_config(arguments.config, flags)
    if arguments.overwrite and arguments.resume:
        raise MorphtoolsError("--overwrite starts anew, and --resume goes on. Pass one of them.")
    if arguments.dry_run:
        print(json.dumps(config.resolved(), indent=2), flush=True)
    runs = _imported("shrink_command")
    command = runs.dry_run if arguments.dry_run else runs.shrink
    return command(config, arguments.overwrite, arguments.config, arguments.resume)


def _imported(module: str) -> ModuleType:
    """Imports the module of a command, and TensorFlow with it."""
    quiet_import.import_tensorflow()
    return import_module(f"morphtools.cli.{module}")
