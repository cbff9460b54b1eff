"""Runs the command in this process."""

import contextlib
import io

from morphtools.cli import main


def run(*arguments):
    """Returns the exit status, and all that was printed."""
    out = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
        try:
            status = main.main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
    return status, out.getvalue()
