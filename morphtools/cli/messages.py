"""Prints errors and warnings, which the library words for Python, in the words of the command."""

import contextlib
import re
import sys
import warnings
from collections.abc import Collection, Iterator

from morphtools.errors import printable

_CALL = re.compile(r"\bmorphtools\.(check|explain|profile|prune|shrink)\b(?:\(model,( [^)]*)\))?")
_SAID_BOTH_WAYS = re.compile(r"\w+=True, or to the command ")
_ARGUMENT = re.compile(
    r"""(?<!\S) (?:
        '[^']*' | [\w.]+\([^)]*\)  # A quoted name or a call, which stays as it is.
        | (?P<name>[a-z_]+) (?P<given>=(?P<value>"[^"]*"|'[^']*'|\[name\]|\w*))? (?=[.,]?(\s|$))
    )""",
    re.VERBOSE,
)
_VALUES = {"True": "", "False": "false", "[name]": "LAYER"}
# What a run config has in place of these arguments of `shrink`.
_IN_A_RUN = {"checkpoint_dir": "--out", "validation_data": "the validation data"}


def in_flags(message: str, flags: Collection[str]) -> str:
    """Rewords `morphtools.shrink` as `morphtools shrink`, and `cost="time"` as `--cost time`."""
    has_config = "config" in flags

    def flag(found: re.Match[str]) -> str:
        name, value = found["name"], found["value"] or ""
        if has_config and name in _IN_A_RUN:
            return _IN_A_RUN[name]
        # Alone, "data" or "budget" is a plain word, and "batch_size" may be the config's key.
        if name not in flags or not (found["given"] or ("_" in name and not has_config)):
            return found[0]
        return " ".join([f"--{name}", _VALUES.get(value, value.strip("'\""))]).rstrip()

    return _ARGUMENT.sub(flag, _CALL.sub(r"morphtools \1\2", _SAID_BOTH_WAYS.sub("", message)))


def say(kind: str, message: object, flags: Collection[str]) -> None:
    """Prints an error or a warning. Its further lines are indented, so none passes for another."""
    text = re.sub(r"\n(?! )", "\n  ", printable(message, keep_lines=True))
    print(f"morphtools: {kind}: {in_flags(text, flags)}", file=sys.stderr)


@contextlib.contextmanager
def showing_warnings(flags: Collection[str]) -> Iterator[None]:
    """Prints warnings, also where the calling program records them or has seen them before."""
    with warnings.catch_warnings():
        if not sys.warnoptions:
            warnings.simplefilter("default", UserWarning)
        # Pillow warns of images that are within the command's own limit.
        warnings.filterwarnings("ignore", "Image size .* decompression bomb")
        warnings.showwarning = lambda message, *_, **__: say("warning", message, flags)
        yield
