"""The types of Keras 3 and of tf_keras, which share no base class, as far as they are used."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from morphtools.errors import MorphtoolsError

# Tensors, arrays or specs, alone or in lists and dicts.
Nest = Any
# Stands in for the layers of a graph: called as `call(layer, *args, **kwargs)`.
LayerCaller = Callable[..., Nest]


class RenamedError(MorphtoolsError):
    """A private name that the installed Keras does not have. It is never the model's fault."""


class Variable(Protocol):
    """A weight: a `keras.Variable`, or in tf_keras a `tf.Variable`."""

    name: str
    shape: Sequence[int]
    dtype: Any
    trainable: bool
    constraint: Any

    def numpy(self) -> np.ndarray: ...

    def assign(self, value: Any) -> object: ...


class Layer(Protocol):
    """A layer, or an operation such as `x + y` in a functional model."""

    name: str
    built: bool
    trainable: bool
    weights: list[Variable]
    variables: list[Variable]
    trainable_weights: list[Variable]
    non_trainable_weights: list[Variable]
    non_trainable_variables: list[Variable]
    losses: list[tf.Tensor]
    metrics: list[Any]
    dtype_policy: Any
    compute_dtype: str
    supports_masking: bool
    # What only some classes have.
    kernel: Variable
    recurrent_kernel: Variable
    embeddings: Variable
    bias: Variable | None
    gamma: Variable | None
    beta: Variable | None
    moving_mean: Variable
    moving_variance: Variable
    axis: Any
    filters: int
    kernel_size: Sequence[int]
    groups: int
    equation: str
    partial_output_shape: Sequence[int]
    target_shape: Sequence[int]
    state_size: Any
    max_value: float | None
    threshold: float
    function: Callable[..., Nest]
    symbol: str | None
    cell: "Layer"
    layer: "Layer"
    forward_layer: "Layer"
    backward_layer: "Layer"

    def __call__(self, *args: Any, **kwargs: Any) -> Nest: ...

    def call(self, *args: Any, **kwargs: Any) -> Nest: ...

    def get_config(self) -> dict[str, Any]: ...

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Layer": ...

    def count_params(self) -> int: ...

    def compute_output_shape(self, input_shape: Nest) -> Nest: ...

    def compute_mask(self, inputs: Nest, mask: Nest) -> Nest: ...

    def get_weights(self) -> list[np.ndarray]: ...

    def set_weights(self, weights: Sequence[np.ndarray]) -> None: ...


class Optimizer(Protocol):
    """An optimizer, or a loss-scaling wrapper of one."""

    iterations: Variable
    learning_rate: Variable

    def get_config(self) -> dict[str, Any]: ...

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Optimizer": ...


class Model(Layer, Protocol):
    """A functional, Sequential or subclassed model."""

    layers: list[Layer]
    optimizer: Optimizer
    distribute_strategy: tf.distribute.Strategy
    steps_per_execution: int
    test_function: Callable[..., Any] | None
    inputs: list[Nest]
    outputs: list[Nest]
    loss: Any
    run_eagerly: bool
    jit_compile: bool
    stop_training: bool

    def compile(self, **arguments: Any) -> None: ...

    def train_step(self, batch: Nest) -> Nest: ...

    def test_step(self, batch: Nest) -> Nest: ...

    def evaluate(self, x: tf.data.Dataset, **arguments: Any) -> dict[str, Any]: ...

    def get_metrics_result(self) -> dict[str, Any]: ...

    def save_spec(self, dynamic_batch: bool = True) -> Any:
        """Only tf_keras has this."""

    def reset_metrics(self) -> None: ...

    def save(self, path: Any) -> None: ...


# Weights of one model, each with its copy in another.
WeightPairs = Sequence[tuple[Variable, Variable]]


class Step(NamedTuple):
    """One call of a layer on symbolic tensors, in a graph of layers."""

    layer: Layer
    args: Sequence[Any]
    kwargs: dict[str, Any]
    outputs: Sequence[Any]
