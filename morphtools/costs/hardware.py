"""The hardware that costs are estimated for, and the TPU chips that can be compiled for."""

from typing import NamedTuple

from morphtools.errors import look_up


class Hardware(NamedTuple):
    """Peak speeds, in units that give latency in nanoseconds.

    Attributes:
        compute: In GFLOP/s.
        bandwidth: Of the memory, in GB/s.
        topology: For a TPU, what the compiler calls a small slice of such chips.
        hbm_gib: For a TPU, the memory of one device. Up to v3 that is one of a chip's two cores.
        chip_config: What makes the compiler treat a chip's cores as one device (megacore).
    """

    compute: float
    bandwidth: float
    topology: str = ""
    hbm_gib: int = 0
    chip_config: str = ""


HARDWARE = {
    # MorphNet's figures. Its TPUv2 is one core, half of a chip.
    "K80": Hardware(8740, 480),
    "P4": Hardware(5500, 192),
    "T4": Hardware(8100, 300),
    "P100": Hardware(9300, 732),
    "V100": Hardware(125000, 900),
    "TPUv2": Hardware(22500, 300, "v2:2x2", 8),
    # Imagined hardware on which only FLOPs, or only bytes, take time.
    "FLOP_LATENCY": Hardware(1, 1e20),
    "MEMORY_LATENCY": Hardware(1e20, 1),
    # For one chip in bfloat16, from the Cloud TPU documentation.
    "TPUv3": Hardware(123000, 900, "v3:2x2", 16),
    "TPUv4": Hardware(275000, 1200, "v4:2x2x1", 32, "megacore"),
    "TPUv5e": Hardware(197000, 819, "v5e:2x2", 16),
    "TPUv5p": Hardware(459000, 2765, "v5p:2x2x1", 95),
    "TPUv6e": Hardware(918000, 1638, "v6e:2x2", 32),
}
CHIPS = {name.removeprefix("TPU"): each for name, each in HARDWARE.items() if each.topology}


def find(name: str) -> Hardware:
    """Returns hardware by its name in any letter case. A TPU's may leave out "TPU"."""
    by_short_name = {_short(key): key for key in HARDWARE}
    key = name if name in HARDWARE else by_short_name.get(_short(name), name)
    return look_up("hardware", key, HARDWARE)


def chip_name(name: str) -> str:
    """Reads "v5e", "V5E" or "TPUv5e" as "v5e"."""
    look_up("chip", _short(name), CHIPS)
    return _short(name)


def _short(name: str) -> str:
    return str(name).lower().removeprefix("tpu").lstrip(" -_")
