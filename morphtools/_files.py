"""Writes files so that a reader sees the old one or the new one, never a part."""

import contextlib
import json
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a path to write to, which becomes `path` if the block ends without an error."""
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=path.parent) as folder:
        draft = pathlib.Path(folder, path.name)
        yield draft
        draft.replace(path)


def write_json(path: pathlib.Path, content: Any) -> None:
    """Writes indented JSON in UTF-8."""
    with replacing(path) as draft:
        text = json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False)
        draft.write_text(text + "\n", encoding="utf-8")
