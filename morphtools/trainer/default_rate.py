"""The peak learning rate of a run that needs no probe."""

import numpy as np

from morphtools.keras_compat import layer_kinds, libraries
from morphtools.keras_compat.protocols import Model
from morphtools.trainer.learning_rate import USUAL

# Below this share a model has much to learn anew, and the rate rises, up to so many times.
_DEEP_CUT, _MOST_RISE = 0.25, 3
# rate / kernel RMS = min(0.03 / kept share, 0.3)
_RELATIVE, _MOST_RELATIVE = 0.03, 0.3
# A shorter run does not recover from such steps, and gets its share of them.
_LONG_STEPS, _LONG_EXAMPLES = 1000, 128_000


def usual(share: float) -> float:
    """Returns the rate for a model that is robust to it, which is to keep `share` of its cost."""
    return USUAL * _DEEP_CUT / min(max(share, _DEEP_CUT / _MOST_RISE), _DEEP_CUT)


def by_kernels(model: Model, share: float, steps: int, batch_size: int) -> float | None:
    """Returns a rate over the usual one, if a trained batch-norm net's kernels have grown large.

    A batch norm undoes a kernel's scale, so only a step's size against the kernel's counts.
    """
    norms = filter(layer_kinds.is_batch_norm, libraries.sublayers(model))
    kernels = [each for each in model.trainable_weights if len(each.shape) > 1]
    if not kernels or not uses_only_batch_norm(model) or not all(each.trainable for each in norms):
        return None
    size = np.median([np.sqrt(np.mean(np.square(each.numpy(), dtype=float))) for each in kernels])
    length = min(1, steps / _LONG_STEPS, steps * batch_size / _LONG_EXAMPLES)
    rate = float(size) * length * _RELATIVE / max(share, _RELATIVE / _MOST_RELATIVE)
    return rate if rate > usual(share) else None


def uses_only_batch_norm(model: Model) -> bool:
    """Returns whether batch norms are the model's only norms. The usual rate suits such nets."""
    layers = libraries.sublayers(model)
    has_others = any(layer_kinds.is_a(each, *layer_kinds.NORMALIZING) for each in layers)
    return any(map(layer_kinds.is_batch_norm, layers)) and not has_others
