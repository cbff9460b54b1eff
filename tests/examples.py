"""Runs a script of examples/ as its reader would."""

import os
import pathlib
import re
import subprocess
import sys

ROOT = pathlib.Path(__file__).parents[1]


def run(name, folder, *arguments):
    """Returns the numbers on each line that it prints, by the words before the colon."""
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *map(str, arguments)]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "MORPHTOOLS_CACHE": str(folder)}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = (line.replace(",", "").partition(":") for line in done.stdout.splitlines())
    return {name: list(map(float, re.findall(r"\d+\.?\d*", rest))) for name, _, rest in lines}
