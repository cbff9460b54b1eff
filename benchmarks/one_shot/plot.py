"""Draws the stored results into docs/one_shot.svg."""

import pathlib

from matplotlib import pyplot

from benchmarks.one_shot import rows

TITLES = {"distilbert": "DistilBERT on SST-2, 512 sentences", "resnet18": "ResNet-18, 500 photos"}
LABELS = {
    "morphtools": "morphtools, no labels",
    "channels only": "morphtools, channels alone",
    "Torch-Pruning": "Torch-Pruning, with labels",
}


def main() -> None:
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "one_shot"}
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for panel, (name, title) in zip(panels, TITLES.items(), strict=True):
        for way, label in LABELS.items():
            found = rows(way="original", model=name) + rows(way=way, model=name)
            of_flops = (row for row in found if not isinstance(row.get("budget"), dict))
            points = sorted((100 * row["share"], row["value"]) for row in of_flops)
            panel.plot(*zip(*points, strict=True), marker="o", label=label)
        panel.set(title=title, xlabel="FLOPs left, %", ylabel="Test accuracy, %")
        panel.grid(alpha=0.3)
    panels[0].legend()
    figure.savefig(pathlib.Path(__file__).parents[2] / "docs/one_shot.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
