"""Shrinks TensorFlow models to a budget by learning which channels they can lose."""

import lazy_loader

from morphtools._util import backend_check

__version__ = "0.1.0"

# __init__.pyi lists the names. Each is loaded on first use, so that `morphtools --help` does not
# wait for TensorFlow.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name not in __all__ or name.endswith("Error") or name in ("cloud", "extend", "tpu_util"):
        return _load(name)
    if backend_check.check() == "jax":
        from morphtools.on_jax import entry

        found = entry.find(name, _load)
    else:
        found = _load(name)
    globals().pop(name, None)  # Not cached, so that each use is checked.
    return found
