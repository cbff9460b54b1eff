"""Support for TensorFlow 1 graphs. Importing this package repairs tf-slim where it is broken."""

from morphtools.v1 import _slim_repairs

_slim_repairs.apply()
