"""The abstract regularizers, for decorators and type checks."""

import abc
from collections.abc import Sequence

import tensorflow as tf


class OpRegularizer(abc.ABC):
    """The scores of one op's output channels. A regularizer decorator takes one and returns one."""

    @property
    @abc.abstractmethod
    def regularization_vector(self) -> tf.Tensor:
        """A float vector: what each channel is penalized by."""

    @property
    @abc.abstractmethod
    def alive_vector(self) -> tf.Tensor:
        """A bool vector: whether each channel is alive."""


class NetworkRegularizer(abc.ABC):
    """The cost and the regularization term of a network."""

    @abc.abstractmethod
    def get_regularization_term(self, ops: Sequence[tf.Operation] | None = None) -> tf.Tensor:
        """Returns the scalar to add to the loss, for `ops` or else for all ops."""

    @abc.abstractmethod
    def get_cost(self, ops: Sequence[tf.Operation] | None = None) -> tf.Tensor:
        """Returns the cost of the alive channels, for `ops` or else for all ops."""
