"""The command line. Nothing here imports TensorFlow before the arguments are known to be good."""

import argparse
import os
import pathlib
import sys
from collections.abc import Sequence

from absl.flags import argparse_flags

import morphtools
from morphtools.errors import MorphtoolsError

BAD_INPUT = 2
INTERRUPTED = 130


def run() -> None:
    """The entry point of the `morphtools` command."""
    sys.exit(main(sys.argv[1:]))


def main(argv: Sequence[str]) -> int:
    """Runs one command, and returns its exit status."""
    arguments = _parser().parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        arguments.command(arguments)
    except (MorphtoolsError, OSError) as error:
        print(f"morphtools: error: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("morphtools: interrupted", file=sys.stderr)
        return INTERRUPTED
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse_flags.ArgumentParser(prog="morphtools", description=morphtools.__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {morphtools.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    about = "Train a small ResNet on handwritten digits, and shrink it to a quarter of its FLOPs."
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument("--out", default="runs/demo", help="where to write (default: %(default)s)")
    demo.set_defaults(command=_demo)

    about = "Shrink a model to a budget, as a YAML run config says."
    shrink = commands.add_parser("shrink", help=about, description=about)
    shrink.add_argument("config", metavar="CONFIG.yaml")
    shrink.add_argument("--out", help="where to write, in place of the config's own folder")
    shrink.set_defaults(command=_shrink)

    for command in (demo, shrink):
        command.add_argument("--overwrite", action="store_true", help="replace an earlier run")
    return parser


def _demo(arguments: argparse.Namespace) -> None:
    from morphtools.cli import runs

    runs.demo(pathlib.Path(arguments.out).expanduser(), arguments.overwrite)


def _shrink(arguments: argparse.Namespace) -> None:
    from morphtools.cli.config import read_config

    config = read_config(pathlib.Path(arguments.config).expanduser())
    if arguments.out is not None:
        config = config.model_copy(update={"out": pathlib.Path(arguments.out).expanduser()})

    from morphtools.cli import runs

    runs.shrink(config, arguments.overwrite)
