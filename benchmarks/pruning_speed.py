"""Measures the time and the memory that pruning ResNet50 takes. Run it with `make bench`."""

import gc
import pathlib
import re

import keras

import morphtools as mt
from benchmarks.timing import medians


def build() -> keras.Model:
    return keras.applications.ResNet50(weights=None)


def resident_bytes(field: str) -> int:
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def main() -> None:
    model = build()
    weights = 4 * model.count_params()
    gc.collect()
    # First, while the allocator holds no memory that an earlier cut has freed. Linux only.
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    mt.prune(model, 0.5)
    extra = resident_bytes("VmHWM") - before
    print(f"Extra memory {extra / 1e6:.0f} MB / weights {weights / 1e6:.0f} MB", end=" = ")
    print(f"{extra / weights:.2f}")

    building, pruning = medians(build, lambda: mt.prune(model, 0.5), rounds=21)
    print(f"Pruning {pruning:.2f} s / building {building:.2f} s = {pruning / building:.2f}")


if __name__ == "__main__":
    main()
