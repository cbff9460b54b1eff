"""Lets `python -m morphtools` stand for the command."""

from morphtools.cli.main import run

if __name__ == "__main__":
    run()
