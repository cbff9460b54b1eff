"""The private Keras 3 names that copying a model by its attributes relies on."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.saving import serialization_lib
from keras.src.utils import tracking

from morphtools._util import tf_internals
from morphtools.keras_compat.protocols import Nest, Step, Variable

_STATE = (
    keras.InputSpec,
    keras.Metric,
    keras.random.SeedGenerator,
    serialization_lib.SerializableDict,
    tracking.Tracker,
)
_GRAPH = (
    *("_inputs", "_inputs_struct", "_outputs", "_outputs_struct"),
    *("_nodes", "_nodes_by_depth", "_operations", "_operations_by_depth"),
)
# What a layer remembers of its calls, and what a model has traced for its own weights.
_EMPTIED = ("_inbound_nodes", "_outbound_nodes", "_losses", "_loss_ids", "_losses_override")
_CLEARED = ("train_function", "test_function", "predict_function", "generate_function", "history")
# What an attached regularizer has put on a model.
_HOOKS = ("_get_own_losses", "_clear_losses")
_DEPENDENCIES = "_self_unconditional_checkpoint_dependencies"
_DEPENDENCY_NAMES = "_self_unconditional_dependency_names"
_DEFERRED_BUILDS = "serialization_deferred_build_state"


class Copying:
    """How Keras 3 copies the parts of a model. `TfKerasCopying` overrides it."""

    SYMBOLIC = keras.KerasTensor
    OPERATION = keras.Operation
    OPTIMIZER = keras.Optimizer
    # Where a layer keeps the shapes that it was built for.
    BUILD_SHAPES = "_build_shapes_dict"

    def is_state(self, thing: object) -> bool:
        """Returns whether an object that is no layer or variable changes as a model is used."""
        is_compiled_loss = isinstance(thing, keras.Loss) and hasattr(thing, "_tracker")
        return is_compiled_loss or isinstance(thing, _STATE)

    def attributes(self, layer: keras.Layer) -> dict[str, Any]:
        """Returns the attributes for a copy of a layer, without its graph and its past calls."""
        own = vars(layer)
        left_out = (*_HOOKS, *(_GRAPH if "_nodes_by_depth" in own else ()))
        found = {name: value for name, value in own.items() if name not in left_out}
        found |= {name: set() if name == "_loss_ids" else [] for name in _EMPTIED if name in own}
        found |= {name: None for name in _CLEARED if name in own and isinstance(layer, keras.Model)}
        if any(hasattr(each, "key") for each in own.get("_seed_generators", ())):  # A strength.
            found["_seed_generators"] = [e for e in layer._seed_generators if not hasattr(e, "key")]
        if own.get(_DEPENDENCIES):
            gone = (*left_out, *_EMPTIED, *_CLEARED)
            found[_DEPENDENCIES] = [each for each in own[_DEPENDENCIES] if each.name not in gone]
            found[_DEPENDENCY_NAMES] = {each.name: each.ref for each in found[_DEPENDENCIES]}
        return found

    def restart(self, twin: keras.Layer, has_new_inputs: bool) -> None:
        """Gives a copy what cannot be copied, and clears what was cached for the old inputs."""
        if has_new_inputs and "_saved_model_inputs_spec" in vars(twin):
            vars(twin).update(_saved_model_inputs_spec=None, _saved_model_arg_spec=None)

    def copy_variable(
        self, weight: keras.Variable, values: np.ndarray, autocast: bool = False
    ) -> Variable:
        """Returns a new weight with these values, and the settings of another."""
        twin = keras.Variable(
            values,
            dtype=weight.dtype,
            trainable=weight.trainable,
            autocast=weight._autocast,
            aggregation=weight.aggregation,
            synchronization=weight.synchronization,
            name=weight.name,
        )
        for name in ("_path", "_regularizer", "_constraint", "_overwrite_with_gradient"):
            vars(twin)[name] = vars(weight)[name]
        return twin

    def set_policy(self, twin: keras.Layer, policy: str) -> None:
        """Changes the dtype policy of one layer, and not that of its sublayers."""
        vars(twin)["_dtype_policy"] = keras.dtype_policies.get(policy)

    def steps(self, graph: keras.Model) -> list[Step]:
        """Returns the calls of a graph of layers, in an order in which they can run."""
        return [_step(node) for node in ordered_nodes(graph) if node.operation]

    def step_of(self, tensor: keras.KerasTensor) -> Step | None:
        """Returns the call that made a symbolic tensor, or None for an input."""
        operation, index, _ = getattr(tensor, "_keras_history", (None, 0, 0))
        node = operation and operation._inbound_nodes[index]
        return None if node is None or node.is_input else _step(node)

    def connect(self, twin: keras.Model, model: keras.Model, copy: Callable[[Nest], Nest]) -> None:
        """Gives a copy its graph. `copy` maps the original's symbolic tensors and layers."""
        if isinstance(model, keras.Sequential):
            # Its graph is a model of its own, and has been copied as an attribute.
            list.__setitem__(twin._layers, slice(None), twin._functional.layers)
            return
        ends = (
            keras.tree.map_structure(copy, s) for s in (model._inputs_struct, model._outputs_struct)
        )
        function = keras.Function(*ends, name=model.name)
        for name in _GRAPH:
            value = vars(function)[name]
            inner = tf_internals.untracked(value)
            vars(twin)[name] = value = value if inner is None else inner
            if tf_internals.untracked(vars(model)[name]) is not None:
                vars(twin)[name] = twin._track_trackable(tf_internals.tracked(value), name, True)
        before = {id(copy(layer)) for layer in model.layers}
        if before != set(map(id, twin.layers)):
            others = [layer for layer in twin._layers if id(layer) not in before]
            list.__setitem__(twin._layers, slice(None), [*others, *twin.layers])
            twin._tracker.stored_ids["layers"] = set(map(id, twin._layers))

    def attach(self, twin: keras.Layer, name: str, sublayer: keras.Layer) -> None:
        """Gives a layer that is built already one more sublayer."""
        twin._tracker.unlock()
        setattr(twin, name, sublayer)
        twin._lock_state()

    def set_arguments(self, operation: keras.Layer, changes: dict[str, Any]) -> None:
        """Changes the config of a class that has no `get_config` of its own."""
        config = getattr(vars(operation).get("_auto_config"), "config", {})
        config.update({name: value for name, value in changes.items() if name in config})

    def is_saving_h5(self) -> bool:
        """Returns whether configs are being written in the old format."""
        return global_state.get_global_attribute("use_legacy_config", False)

    def rebuilding_caller(self) -> str | None:
        """Names the function of Keras, if one is running, that rebuilds layers from configs."""
        for frame, _ in traceback.walk_stack(None):
            is_keras = frame.f_globals.get("__name__", "").startswith(("keras.", "tf_keras."))
            if is_keras and frame.f_code.co_name in ("clone_model", "__deepcopy__", "__reduce__"):
                return frame.f_code.co_name
        return None

    @contextlib.contextmanager
    def building_at_once(self) -> Iterator[None]:
        """Keeps Keras from putting off the build of a layer that is loaded inside another."""
        outer = global_state.get_global_attribute(_DEFERRED_BUILDS)
        global_state.set_global_attribute(_DEFERRED_BUILDS, None)
        try:
            yield
        finally:
            global_state.set_global_attribute(_DEFERRED_BUILDS, outer)

    @contextlib.contextmanager
    def without_values(self) -> Iterator[None]:
        """Lets a model be built for the shapes of its weights, which then take no memory."""
        waiting = global_state.get_global_attribute("uninitialized_variables")
        global_state.set_global_attribute("uninitialized_variables", [])
        try:
            with keras.StatelessScope(initialize_variables=False):
                yield
        finally:
            global_state.set_global_attribute("uninitialized_variables", waiting)

    def symbolic(self, spec: tf.TensorSpec) -> keras.KerasTensor:
        """Returns a symbolic tensor to call a layer on."""
        return keras.KerasTensor(spec.shape, spec.dtype.name)

    def build_shapes(self, layer: keras.Layer) -> Sequence[Any]:
        """Returns the shapes that a layer was built for, nested as its arguments are."""
        return list((vars(layer).get(self.BUILD_SHAPES) or {}).values())


def ordered_nodes(graph: keras.Model) -> list[Any]:
    """Returns the nodes of a graph of either library, without its inputs, in the order to run."""
    by_depth = graph._nodes_by_depth
    nodes = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [node for node in nodes if not node.is_input]


def _step(node: Any) -> Step:
    return Step(node.operation, node.arguments.args, node.arguments.kwargs, node.outputs)
