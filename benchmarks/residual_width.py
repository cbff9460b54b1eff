"""Measures what would come of cutting DistilBERT's residual width, which `prune` leaves whole.

The width is freed as a hidden one under a norm is, and competes in the same budget. Its harms are
multiplied by each of some weights, in case the ranking overrates them. Needs the `hub` extra.
"""

import argparse
import math
import pathlib
import warnings
from unittest import mock

import numpy as np

from benchmarks import timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--budget", type=float, default=0.3)
    parser.add_argument("--weights", type=float, nargs="+", default=[math.inf, 1, 0.1])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    timing.use_one_thread()
    import keras_hub

    import morphtools as mt
    from benchmarks import pretrained
    from morphtools.channels import residuals
    from morphtools.selection.analysis import Analysis

    mt.extend.register_attributes(
        keras_hub.layers.TokenAndPositionEmbedding,
        lambda layer, _: {"embedding_dim": layer.token_embedding.output_dim},
    )
    task = pretrained.distilbert(arguments.folder)
    pruner = mt.Pruner(task.model, data=task.calibration, factor=False, verbose=False)
    scores = Analysis.scores
    print(f"| Weight | Residual width | KL | Validation {task.metric} | Test {task.metric} |")
    print("|---|---|---|---|---|")
    for weight in arguments.weights:

        def weighted(
            analysis: Analysis, ranked: np.ndarray | None = None, weight: float = weight
        ) -> np.ndarray:
            found = scores(analysis, ranked)
            if ranked is not None:
                return found
            for group in analysis.channels.inexact:
                found[analysis.channels.span(group)] *= min(weight, 1e12)
            return found

        with (
            mock.patch.object(residuals, "frozen_in_streams", lambda tracker, *_: tracker.freezes),
            mock.patch.object(Analysis, "scores", weighted),
        ):
            result = pruner.prune(arguments.budget)
        width = result.model.backbone.token_embedding.output_dim
        figures = (task.measure(result.model, each) for each in (task.validation, task.test))
        cells = [f"{weight:g}", str(width), f"{result.fidelity['kl']:.3f}"]
        print("|", " | ".join([*cells, *(f"{each:.2f}" for each in figures)]), "|", flush=True)


if __name__ == "__main__":
    main()
