"""From scores to masks over a model's channels."""

import numpy as np

from morphtools.selection.analysis import Analysis


def best(
    analysis: Analysis, scores: np.ndarray, keep: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Narrows the mask `keep` to the highest-scoring `counts[group]` channels of each group."""
    narrowed = keep.copy()
    for group in analysis.prunable:
        span = analysis.channels.span(group)
        order = np.argsort(-np.where(keep[span], scores[span], -1), kind="stable")
        narrowed[span.start + order[counts[group] :]] = False
    return narrowed


def alive_counts(analysis: Analysis, scores: np.ndarray) -> np.ndarray:
    """Returns how many channels each group needs, for all alive ones of its family to stay."""
    channels = analysis.channels
    return channels.balanced(channels.counts(scores > analysis.ranking.threshold))
