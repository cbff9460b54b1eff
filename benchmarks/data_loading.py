"""The command's memory on an .npz file, and the rate at which it streams JPEGs.

Usage: python -m benchmarks.data_loading [OTHER_CHECKOUT]. Each figure is from a process of its own.
"""

import os
import pathlib
import statistics
import subprocess
import sys
import tempfile

import keras
import numpy as np
from PIL import Image

_NPZ_IMAGES = (10_000, 100_000)
# The files' width and height, the model's input size, and how many files there are.
_JPEGS = ((500, 375, 224, 640), (256, 256, 64, 1280), (32, 32, 32, 3200))
_ROUNDS = 3

# It also runs on a23f730, where a folder of images is a dataset.
_STREAM = """
import pathlib, time
import keras, tensorflow as tf
from morphtools.cli.config import read_config
from morphtools.cli.data_source import load_data
from morphtools.training import data

config, model = read_config(pathlib.Path("run.yaml")), keras.saving.load_model("model.keras")
train, _ = load_data(config, model)
if not isinstance(train, tf.data.Dataset):
    from morphtools.training import arrays

    train = arrays.Reader(arrays.as_rows(train, "train"))
training = data.for_training(train, config.batch_size, None)
batches, steps = iter(training.batches(0, 0)), training.steps_per_epoch
for _ in range(steps // 2):
    next(batches)
start = time.perf_counter()
for _ in range(2 * steps):
    next(batches)
print(2 * steps * config.batch_size / (time.perf_counter() - start))
"""

_SHRINK = """
import pathlib, re
from morphtools.cli.main import main

flags = "--overwrite --epochs 1 --rescale 1/255 --validation_split 0.1".split()
assert main(["shrink", "run.yaml", *flags]) == 0
print(1024 * int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]))
"""


def main() -> None:
    """Prints the figures of this checkout, and beside them those of another."""
    checkouts = [pathlib.Path(__file__).parents[1], *map(os.path.abspath, sys.argv[1:2])]
    with tempfile.TemporaryDirectory() as scratch:
        _memory(pathlib.Path(scratch), checkouts)
    for case in _JPEGS:
        with tempfile.TemporaryDirectory() as scratch:
            _rate(pathlib.Path(scratch), checkouts, *case)


def _memory(folder: pathlib.Path, checkouts: list) -> None:
    _write_run(folder, 32, "data.npz")
    sizes, peaks = [], []
    for count in _NPZ_IMAGES:
        x = np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype="uint8")
        np.savez(folder / "data.npz", x=x, y=np.arange(count) % 2)
        sizes.append((folder / "data.npz").stat().st_size)
        peaks.append([_figure(_SHRINK, folder, checkout) for checkout in checkouts])
    for checkout, small, large in zip(checkouts, *peaks, strict=True):
        print(
            f"{checkout}: peaks of {small / 1e6:.0f} and {large / 1e6:.0f} MB for files of "
            f"{sizes[0] / 1e6:.0f} and {sizes[1] / 1e6:.0f} MB, or "
            f"{(large - small) / (sizes[1] - sizes[0]):.2f} bytes for each byte"
        )


def _rate(
    folder: pathlib.Path, checkouts: list, width: int, height: int, side: int, count: int
) -> None:
    _write_run(folder, side, "images")
    rng = np.random.default_rng(0)
    for index in range(count):
        (path := folder / f"images/{index % 2}/{index}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        # Enlarged noise compresses about as well as a photograph.
        coarse = rng.integers(256, size=(height // 6, width // 6, 3), dtype="uint8")
        Image.fromarray(coarse).resize((width, height)).save(path, quality=90)
    # They take turns, so that other load on the machine meets both alike.
    rounds = [[_figure(_STREAM, folder, each) for each in checkouts] for _ in range(_ROUNDS)]
    rates = " / ".join(f"{statistics.median(each):,.0f}" for each in zip(*rounds, strict=True))
    ratios = sorted(each[0] / each[-1] for each in rounds)
    ratio = f", ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(
        f"{width}x{height} to {side}x{side}: {rates} images a second{ratio * (len(checkouts) > 1)}"
    )


def _write_run(folder: pathlib.Path, side: int, data: str) -> None:
    layers = keras.layers
    body = [layers.Conv2D(8, 4, 4), layers.BatchNormalization(), layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input((side, side, 3)), *body, layers.Dense(2, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.save(folder / "model.keras")
    (folder / "run.yaml").write_text(f"model: model.keras\ndata: {data}\nbudget: 0.5\nout: out\n")


def _figure(program: str, folder: pathlib.Path, checkout: object) -> float:
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout.split()[-1])


if __name__ == "__main__":
    main()
