"""The widths that a model's layers keep."""

from collections.abc import Mapping, Sequence


class Structure(dict[str, int]):
    """A dict from the name of each convolution or dense layer to the channels that it keeps.

    A layer inside a nested model is named "model/layer".

    Attributes:
        kept: For each layer, the indices of the output channels that it keeps.
        original: For each layer, its width before pruning.
    """

    def __init__(self, kept: Mapping[str, Sequence[int]], original: Mapping[str, int]) -> None:
        super().__init__({name: len(indices) for name, indices in kept.items()})
        self.kept = {name: tuple(indices) for name, indices in kept.items()}
        self.original = dict(original)
