"""Sizes far above real use, past which a file or a graph is refused. docs/limits.md lists them."""

import zipfile

from morphtools.errors import MorphtoolsError

SETTINGS_BYTES = 2**20
SETTINGS_VALUES = 100_000
SETTINGS_DEPTH = 20
JSON_BYTES = 2**28
JSON_DEPTH = 300
RECORD_VALUES = 2**24
RECORD_BATCH = 4096
TEXT_BYTES = 2**28
TEXT_LINES = 10_000_000
LINE_LENGTH = 1_000_000
LABEL_DIGITS = 18
IMAGE_PIXELS = 150_000_000
IMAGE_SIDE = 65_535
FOLDER_DEPTH = 100
UNPACKED_BYTES = 2**36
GRAPH_OPS = 2_000_000
CALL_DEPTH = 100


def check_size(path: object, size: int, limit: int) -> None:
    """Raises if a file has more bytes than its kind may."""
    if size > limit:
        raise MorphtoolsError(
            f"{path} is larger than the limit of {limit >> 20} MiB. Is it the right file?"
        )


def check_archive(path: object, archive: zipfile.ZipFile) -> None:
    """Raises if the archive unpacks to too much. A member cannot yield more than it declares."""
    size = sum(member.file_size for member in archive.infolist())
    if size > UNPACKED_BYTES:
        raise MorphtoolsError(
            f"{path} unpacks to {size / 2**30:,.0f} GiB, and the limit is {UNPACKED_BYTES >> 30}. "
            "Data of that size can be streamed as a tf.data.Dataset, and a model be a SavedModel."
        )
