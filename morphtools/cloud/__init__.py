"""Reaches a Cloud TPU, and compiles for one without having it."""

import lazy_loader

# Loaded on first use, so that the compiler's process does not import TensorFlow.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
