"""Asks the TPU compiler for the cycles of random convolutions, and keeps the answers.

Each takes a few seconds. A run goes on from the rows that the file already has.
"""

import argparse
import csv
import pathlib
import random
from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from morphtools.cloud import compiler

DATA = pathlib.Path(__file__).parent / "data"
# By chip, the shapes to calibrate on, and those that are held out.
COUNTS = {
    "v6e": (60, 100),
    "v5e": (50, 100),
    "v4": (50, 100),
    "v5p": (30, 10),
    "v3": (30, 10),
    "v2": (30, 10),
}
_DEPTHWISE = 6
# Inputs and outputs on both sides of the steps, where the random shapes are too few to show them.
_STEPS = [
    (256, 128),
    (256, 136),
    (256, 192),
    (256, 256),
    (192, 256),
    (192, 192),
    (136, 384),
    (320, 320),
]
# The widths that nets have at each size of image.
_WIDTHS = {56: (16, 256), 28: (32, 512), 14: (64, 768), 7: (96, 1024)}


class Conv(NamedTuple):
    """A bfloat16 convolution with "same" padding. A depthwise one has no `outputs` of its own."""

    batch: int
    size: int
    window: int
    stride: int
    inputs: int
    outputs: int


def shapes(split: str) -> Iterator[Conv]:
    """Yields the same endless shapes for every chip. Half of the widths are round."""
    if split == "steps":
        yield from (Conv(128, 14, 3, 1, *widths) for widths in _STEPS)
    rng = random.Random(split)
    while True:
        size = rng.choice([7, 7, 14, 14, 28, 56])
        low, high = _WIDTHS[size]
        inputs, outputs = (
            rng.randint(low, high)
            if rng.random() < 0.5
            else 64 * rng.randint(-(-low // 64), high // 64)
            for _ in range(2)
        )
        window = 3 if split == "depthwise" else rng.choice([1, 3])
        stride = 2 if rng.random() < 0.15 else 1
        batch = rng.choice([8, 32, 64, 128, 128])
        yield Conv(batch, size, window, stride, inputs, 0 if split == "depthwise" else outputs)


def cycles(compile_for: compiler.Compiler, chip: str, conv: Conv) -> int:
    operation = tf.nn.conv2d if conv.outputs else tf.nn.depthwise_conv2d
    strides = [1, conv.stride, conv.stride, 1]
    function = tf.function(
        lambda x, k: operation(x, k, strides, "SAME"), jit_compile=True, autograph=False
    )
    data = tf.TensorSpec((conv.batch, conv.size, conv.size, conv.inputs), tf.bfloat16)
    kernel = tf.TensorSpec((conv.window, conv.window, conv.inputs, conv.outputs or 1), tf.bfloat16)
    return compile_for(chip, function, data, kernel).cycles


def read(chip: str, split: str) -> dict[Conv, int]:
    """Returns the cycles that are on record."""
    path = DATA / f"{chip}.csv"
    rows = list(csv.reader(path.read_text().splitlines()))[1:] if path.exists() else []
    return {Conv(*map(int, row[1:-1])): int(row[-1]) for row in rows if row[0] == split}


def record(compile_for: compiler.Compiler, chip: str, split: str, count: int) -> None:
    path, known = DATA / f"{chip}.csv", read(chip, split)
    seen = read(chip, "calibration") if split == "held_out" else {}
    if not path.exists():
        path.write_text(",".join(["split", *Conv._fields, "cycles"]) + "\n")
    for conv in shapes(split):
        if len(known) >= count:
            return
        if conv not in known and conv not in seen:
            known[conv] = cycles(compile_for, chip, conv)
            with path.open("a") as file:
                print(split, *conv, known[conv], sep=",", file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chips", nargs="*", default=list(COUNTS))
    chips = parser.parse_args().chips
    with compiler.running() as compile_for:
        for chip in chips:
            record(compile_for, chip, "calibration", COUNTS[chip][0])
            record(compile_for, chip, "steps", len(_STEPS))
            record(compile_for, chip, "depthwise", _DEPTHWISE)
        for chip in chips:
            record(compile_for, chip, "held_out", COUNTS[chip][1])


if __name__ == "__main__":
    main()
