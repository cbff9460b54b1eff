"""What morphtools uses of Keras 3 and of tf_keras, which share no base class."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

# Tensors, arrays or specs, alone or in lists and dicts.
Nest = Any
# Stands in for the layers of a graph: called as `call(layer, *args, **kwargs)`.
LayerCaller = Callable[..., Nest]


class Variable(Protocol):
    """A weight: a `keras.Variable`, or in tf_keras a `tf.Variable`."""

    name: str
    shape: Sequence[int]
    dtype: Any
    trainable: bool

    def numpy(self) -> np.ndarray: ...

    def assign(self, value: Any) -> object: ...

    def __getattr__(self, name: str) -> Any:
        """What differs between the libraries."""


class Layer(Protocol):
    """A layer, or an operation such as `x + y` in a functional model."""

    name: str
    built: bool
    trainable: bool
    weights: list[Variable]
    variables: list[Variable]
    trainable_weights: list[Variable]
    non_trainable_weights: list[Variable]
    losses: list[tf.Tensor]

    def __call__(self, *args: Any, **kwargs: Any) -> Nest: ...

    def __getattr__(self, name: str) -> Any:
        """What only some classes have, such as `kernel` or `gamma`."""

    def call(self, *args: Any, **kwargs: Any) -> Nest: ...

    def get_config(self) -> dict[str, Any]: ...

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Layer": ...

    def count_params(self) -> int: ...


class Optimizer(Protocol):
    """An optimizer, or a loss-scaling wrapper of one."""

    iterations: Variable

    def __getattr__(self, name: str) -> Any:
        """What differs between the libraries."""

    def get_config(self) -> dict[str, Any]: ...

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Optimizer": ...


class Model(Layer, Protocol):
    """A functional, Sequential or subclassed model."""

    layers: list[Layer]
    optimizer: Optimizer
    distribute_strategy: tf.distribute.Strategy
    train_function: object
    test_function: object

    def compile(self, **arguments: Any) -> None: ...

    def save(self, path: Any) -> None: ...


# Weights of one model, each with its copy in another.
WeightPairs = Sequence[tuple[Variable, Variable]]


class Step(NamedTuple):
    """One call of a layer on symbolic tensors, in a graph of layers."""

    layer: Layer
    args: Sequence[Any]
    kwargs: dict[str, Any]
    outputs: Sequence[Any]


class Copying(Protocol):
    """The modules `keras_copying` and `tf_keras_copying`. The former has the docstrings."""

    @property
    def SYMBOLIC(self) -> Any: ...

    @property
    def OPERATION(self) -> Any: ...

    @property
    def OPTIMIZER(self) -> Any: ...

    @property
    def BUILD_SHAPES(self) -> str: ...

    def is_state(self, thing: object) -> bool: ...

    def attributes(self, layer: Layer) -> dict[str, Any]: ...

    def restart(self, twin: Layer, has_new_inputs: bool) -> None: ...

    def copy_variable(
        self, weight: Any, values: np.ndarray, autocast: bool = False
    ) -> Variable: ...

    def set_policy(self, twin: Layer, policy: str) -> None: ...

    def steps(self, graph: Model) -> list[Step]: ...

    def step_of(self, tensor: Any) -> Step | None: ...

    def connect(self, twin: Model, model: Model, copy: Callable[[Nest], Nest]) -> None: ...

    def attach(self, twin: Layer, name: str, sublayer: Layer) -> None: ...

    def set_arguments(self, operation: Layer, changes: dict[str, Any]) -> None: ...

    def is_saving_h5(self) -> bool: ...

    def building_at_once(self) -> contextlib.AbstractContextManager[None]: ...

    def symbolic(self, spec: tf.TensorSpec) -> Any: ...

    def build_shapes(self, layer: Layer) -> Sequence[Any]: ...


class KerasLibrary(Protocol):
    """The modules `keras_internals` and `tf_keras_internals`. The former has the docstrings."""

    @property
    def LIBRARY(self) -> Any: ...

    @property
    def TITLE(self) -> str: ...

    @property
    def APPLICATION_LAYERS(self) -> Sequence[type]: ...

    @property
    def COPYING(self) -> Copying: ...

    def layer_graph(self, layer: Layer) -> Model | None: ...

    def replay(self, model: Model, inputs: Nest, call: LayerCaller) -> Any: ...

    def invoke(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def input_structure(self, model: Model) -> Any: ...

    def input_like(self, original: Any, shape: Sequence[int | None]) -> Any: ...

    def flatten_layers(self, layer: Layer, recursive: bool) -> Iterable[Layer]: ...

    def stateless(
        self,
    ) -> contextlib.AbstractContextManager[Any]: ...

    def compile_arguments(self, model: Model) -> dict[str, Any] | None: ...

    def compute_loss(self, model: Model, *data: Any, training: bool) -> tf.Tensor: ...

    def loss_on_host(
        self, model: Model, x: Nest, y: Nest, predictions: Nest, sample_weight: Nest
    ) -> tf.Tensor: ...

    def minimize(
        self,
        optimizer: Optimizer,
        loss: tf.Tensor,
        weights: Sequence[Variable],
        tape: tf.GradientTape,
        watched: Sequence[tf.Variable] = (),
    ) -> list[tf.Tensor | None]: ...

    def build_training_state(self, model: Model, batch: Any) -> None: ...

    def forget_losses(self, model: Model) -> None: ...

    def set_extra_loss(
        self, model: Model, key: object, loss: Callable[[], tf.Tensor] | None
    ) -> None: ...

    def fresh_optimizer(self, optimizer: Optimizer, twins: WeightPairs = ()) -> Optimizer: ...

    def build_optimizer(self, optimizer: Optimizer, weights: Sequence[Variable]) -> None: ...

    def optimized_weights(self, optimizer: Optimizer, model: Model) -> list[Variable]: ...

    def optimizer_variables(self, optimizer: Optimizer) -> list[Variable]: ...

    def copy_python_state(self, source: Optimizer, target: Optimizer) -> None: ...

    def stand_in(self, value: Any, name: str, weight: Variable) -> Variable: ...

    def unwrapped(self, weight: Variable) -> tf.Variable: ...
