"""The base class of the regularizers for gates."""

from morphtools.v1.network_regularizers._base import LogisticSigmoidRegularizer

__all__ = ["LogisticSigmoidRegularizer"]
