"""Runs the command in this process, or Python in another."""

import contextlib
import io
import os
import subprocess
import sys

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


def python(*arguments, cwd=None, **variables):
    """Returns the finished process, which has TensorFlow's messages at their default."""
    inherited = {name: value for name, value in os.environ.items() if "LOG_LEVEL" not in name}
    command, pipes = [sys.executable, *arguments], {"capture_output": True, "text": True}
    return subprocess.run(command, cwd=cwd, env=inherited | variables, **pipes)
