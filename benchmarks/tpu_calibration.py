"""Fits the rates of the tpu_cycles cost to the compiler's, and measures it on other shapes.

Run it with `make calibrate`, which first asks the compiler for any shape that is not on record.
"""

import json
import pathlib

import numpy as np
from scipy import optimize

from benchmarks import tpu_shapes
from morphtools.costs import tpu_cycles
from morphtools.costs.tpu_cycles import Ops, Rates

_START = Rates(3000, 2e-3, 5e-3, 8e-3, 1.5e-5, 1.5e-5, 1.5e-5, 1.5e-5, 1e-3)
# Few shapes have some pairs of layouts. This holds their rates near the commonest one's.
_PULL = 0.05


def ratios(rates: Rates, cycles: dict[tpu_shapes.Conv, int]) -> np.ndarray:
    """Returns the cost of each convolution over the compiler's cycles."""
    batch, size, window, stride, inputs, outputs = np.array(list(cycles), float).T
    pixels = np.ceil(size / stride) ** 2
    lanes = np.full(len(batch), tpu_cycles.LANES)
    ops = Ops(window**2 * pixels, size**2, pixels, lanes, outputs == 0, batch)
    widths = inputs, np.where(outputs == 0, inputs, outputs)
    return tpu_cycles.estimate(rates, ops, *widths) / np.array(list(cycles.values()))


def fit(chip: str) -> Rates:
    splits = ("calibration", "steps", "depthwise")
    cycles = {conv: n for split in splits for conv, n in tpu_shapes.read(chip, split).items()}

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.append(
            np.log(ratios(Rates(*np.exp(logs)), cycles)), _PULL * (logs[5:8] - logs[4])
        )

    # The larger of two sides makes for local minima, so the search starts from several scales.
    starts = (np.log(_START) + np.log(scale) for scale in (0.3, 1, 3))
    fits = (optimize.least_squares(residuals, s, loss="soft_l1", f_scale=0.1) for s in starts)
    best = min(fits, key=lambda found: found.cost)
    return Rates(*(float(f"{rate:.4g}") for rate in np.exp(best.x)))


def main() -> None:
    fitted = {chip: fit(chip) for chip in sorted(tpu_shapes.COUNTS)}
    path = pathlib.Path(tpu_cycles.__file__).with_suffix(".json")
    path.write_text(
        json.dumps({c: rates._asdict() for c, rates in fitted.items()}, indent=2) + "\n"
    )
    print("| Chip | Held-out shapes | Median error | 90th percentile |\n|---|---|---|---|")
    for chip, rates in fitted.items():
        if held_out := tpu_shapes.read(chip, "held_out"):
            median, tail = np.quantile(abs(ratios(rates, held_out) - 1), [0.5, 0.9])
            print(f"| {chip} | {len(held_out)} | {median:.1%} | {tail:.0%} |")


if __name__ == "__main__":
    main()
