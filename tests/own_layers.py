"""Layers and models as users write them, in either Keras."""

import functools
import types


def of(library):
    return _define(library.layers.Layer, library.Model, library.layers)


@functools.cache
def _define(layer_class, model_class, layers):
    class Scale(layer_class):
        """Keeps a width in its config."""

        def __init__(self, width, **options):
            super().__init__(**options)
            self.width = width
            self.factors = self.add_weight(name="factors", shape=(width,), initializer="uniform")

        def call(self, x):
            return x * (1 + self.factors)

        def get_config(self):
            return super().get_config() | {"width": self.width}

    class Block(model_class):
        def __init__(self, width, **options):
            super().__init__(**options)
            self.width = width
            self.conv = layers.Conv2D(width, 1, name="inner")

        def call(self, x):
            return x + self.conv(x)

        def get_config(self):
            return {"width": self.width, "name": self.name}

    class Residual(layer_class):
        """Is given a layer, and has no config."""

        def __init__(self, inner, **options):
            super().__init__(**options)
            self.inner = inner

        def call(self, x):
            return x + self.inner(x)

    return types.SimpleNamespace(Scale=Scale, Block=Block, Residual=Residual)
