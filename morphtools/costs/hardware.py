"""Peak speeds of hardware, for the latency cost."""

from typing import NamedTuple


class Hardware(NamedTuple):
    """Peak compute in GFLOP/s and memory bandwidth in GB/s, so that latency is in nanoseconds."""

    compute: float
    bandwidth: float


HARDWARE = {
    # MorphNet's figures. Its TPUv2 is one core, half of a chip.
    "K80": Hardware(8740, 480),
    "P4": Hardware(5500, 192),
    "T4": Hardware(8100, 300),
    "P100": Hardware(9300, 732),
    "V100": Hardware(125000, 900),
    "TPUv2": Hardware(22500, 300),
    # Imagined hardware on which only FLOPs, or only bytes, take time.
    "FLOP_LATENCY": Hardware(1, 1e20),
    "MEMORY_LATENCY": Hardware(1e20, 1),
    # For one chip in bfloat16, from the Cloud TPU documentation.
    "TPUv3": Hardware(123000, 900),
    "TPUv4": Hardware(275000, 1200),
    "TPUv5e": Hardware(197000, 819),
    "TPUv5p": Hardware(459000, 2765),
    "TPUv6e": Hardware(918000, 1638),
}
