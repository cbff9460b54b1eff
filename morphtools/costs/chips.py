"""The TPU chips that can be compiled for."""

from typing import NamedTuple

from morphtools.errors import look_up


class Chip(NamedTuple):
    """What the compiler calls a small slice of such chips, and the HBM of one of its devices."""

    topology: str
    hbm_gib: int


# From the Cloud TPU documentation. Up to v4 a device here is one of a chip's two cores.
CHIPS = {
    "v2": Chip("v2:2x2", 8),
    "v3": Chip("v3:2x2", 16),
    "v4": Chip("v4:2x2x1", 16),
    "v5e": Chip("v5e:2x2", 16),
    "v5p": Chip("v5p:2x2x1", 95),
    "v6e": Chip("v6e:2x2", 32),
}


def chip_name(name: str) -> str:
    """Reads "v5e", "V5E" or "TPUv5e"."""
    plain = name.lower().removeprefix("tpu").lstrip(" -_") if isinstance(name, str) else name
    look_up("chip", plain, CHIPS)
    return plain
