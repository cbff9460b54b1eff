"""MorphNet's module layout, over morphtools's engine: replace `morph_net` with `morphtools.v1`.

Importing this package also repairs tf-slim where it is broken.
"""

from morphtools.v1 import _slim_repairs

_slim_repairs.apply()
