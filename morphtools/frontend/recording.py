"""Traces a Keras model once, and notes each call of a layer, at any depth."""

import bisect
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from morphtools._util import tf_internals
from morphtools.keras_compat import layer_kinds, libraries, replay
from morphtools.keras_compat.protocols import Layer, Model, Nest

# Their sublayers have no names of their own.
_CLOSED = (
    *layer_kinds.ATTENTION,
    *layer_kinds.RECURRENT,
    "StackedRNNCells",
    "TimeDistributed",
    "SpectralNormalization",
)


@dataclasses.dataclass(eq=False)
class Recorded:
    """One call. `parent` is the call of the layer whose code made it."""

    layer: Layer
    name: str
    parent: "Recorded | None"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: Nest = None

    def inputs(self) -> list[tf.Tensor]:
        """Returns the tensors among the arguments, in the order of the parameters of `call`."""
        if not tensors(self.kwargs) or not libraries.is_layer(self.layer):
            return tensors((self.args, self.kwargs))
        order = list(inspect.signature(type(self.layer).call).parameters)
        names = sorted(self.kwargs, key=lambda name: [*order, name].index(name))
        return tensors((self.args, [self.kwargs[name] for name in names]))


class Recording:
    """One trace.

    Args:
        run: Takes this recording and placeholders for `specs`, and runs the model.
        names: By the id of a layer, the name that it is to have.

    Attributes:
        calls: Each after the calls that it made.
        nested: The calls of the nested graphs that were run layer by layer, with no outputs.
    """

    def __init__(
        self,
        run: Callable[["Recording", Nest], Nest],
        specs: Nest,
        autograph: bool,
        names: Mapping[int, str],
    ) -> None:
        self.calls: list[Recorded] = []
        self.nested: list[Recorded] = []
        self._names, self._taken = dict(names), set(names.values())
        self._stack: list[Recorded] = []
        self._scopes: dict[int, str] = {}
        # From each position in the graph on, the layer that the ops belong to.
        self._starts: list[int] = []
        self._owners: list[str] = []
        self._convert: Callable[[Any], Any] = lambda function: function

        def forward(inputs: Nest) -> None:
            self.graph = tf.compat.v1.get_default_graph()
            if autograph:
                self._convert = tf_internals.autograph_converter()
            outputs = run(self, inputs)
            self.inputs, self.outputs = tensors(inputs), tensors(outputs)
            self.output_keys = sorted(outputs) if isinstance(outputs, Mapping) else []

        if autograph:
            tf.function(forward).get_concrete_function(specs)
            return
        # It can do without the work of becoming a function.
        with tf_internals.scratch_graph().as_default():
            placeholder = tf.compat.v1.placeholder
            forward(
                keras.tree.map_structure(lambda s: placeholder(s.dtype, s.shape, s.name), specs)
            )

    def run_model(self, model: Model, inputs: Nest, training: bool) -> Nest:
        """Runs a whole model. The names of its layers do not start with its own."""
        self._scopes[id(model)] = ""
        return replay.run(model, inputs, self.visit, self._visit_nested, training)

    def visit(self, layer: Layer, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Nest:
        """Runs a layer that no other layer's code calls."""
        self._taken.add(self._names.setdefault(id(layer), name))
        with self._watching(layer):
            return self._record(
                layer, lambda: replay.invoke(layer, name, args, kwargs), args, kwargs
            )

    def owner_at(self, position: int) -> str:
        """Returns the name of the layer that made the op at this position of the graph."""
        index = bisect.bisect_right(self._starts, position) - 1
        return self._owners[index] if index >= 0 else ""

    def _visit_nested(self, model: Model, inputs: Nest) -> None:
        self.nested.append(Recorded(model, model.name, None, (inputs,), {}))

    def _record(
        self, layer: Layer, run: Callable[[], Nest], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Nest:
        parent = self._stack[-1] if self._stack else None
        call = Recorded(layer, self._name(layer, parent), parent, args, dict(kwargs))
        self._mark(call.name)
        self._stack.append(call)
        try:
            call.outputs = run()
        finally:
            self._stack.pop()
        if parent is not None:
            self._mark(parent.name)
        if layer_kinds.kind(layer) == "TextVectorization":
            _fix_length(layer, call)
        self.calls.append(call)
        return call.outputs

    def _mark(self, name: str) -> None:
        self._starts.append(self.graph.version)
        self._owners.append(name)

    def _name(self, layer: Layer, parent: Recorded | None) -> str:
        if id(layer) not in self._names:
            assert parent is not None
            if layer_kinds.is_a(parent.layer, *_CLOSED) or layer_kinds.obstacle(parent.layer):
                return parent.name
            path = name = self._scopes.get(id(parent.layer), f"{parent.name}/") + layer.name
            count = 0
            while name in self._taken:  # Keras lets the sublayers of a class share a name.
                name = f"{path}:{(count := count + 1)}"
            self._names[id(layer)] = name
            self._taken.add(name)
        return self._names[id(layer)]

    @contextlib.contextmanager
    def _watching(self, layer: Layer) -> Iterator[None]:
        """Stands in for the `call` of each sublayer, for a while."""
        parts = libraries.sublayers(layer)[1:] if libraries.is_layer(layer) else []
        owns = {id(part): (part, vars(part).get("call")) for part in parts if part is not layer}
        try:
            for part, _ in owns.values():
                vars(part)["call"] = self._watcher(part)
            yield
        finally:
            for part, own in owns.values():
                vars(part).pop("call", None)
                if own is not None:
                    vars(part)["call"] = own

    def _watcher(self, layer: Layer) -> Callable[..., Nest]:
        follower = vars(layer).get(layer_kinds.FOLLOWER)
        # A follower counts as the next layer, and not as a part of this one.
        own = layer.call if follower is None else type(layer).call.__get__(layer)

        @tf.autograph.experimental.do_not_convert
        @functools.wraps(own)
        def call(*args: Any, **kwargs: Any) -> Nest:
            run = functools.partial(self._convert(own), *args, **kwargs)
            # The body of a loop or of a tf.function is another graph, which counts as its caller.
            is_outermost = tf.compat.v1.get_default_graph() is self.graph
            outputs = self._record(layer, run, args, kwargs) if is_outermost else run()
            return outputs if follower is None else follower(outputs)

        return call


def _fix_length(layer: Layer, call: Recorded) -> None:
    """Sets the shape of tokenized text, which TensorFlow leaves open even where it is padded."""
    given, made = tensors(call.args), call.outputs
    if given and tf.is_symbolic_tensor(made) and made.shape.rank in (None, 2):
        made.set_shape([given[0].shape[0], layer.compute_output_shape(given[0].shape)[-1]])


def tensors(nest: Nest) -> list[tf.Tensor]:
    """Returns the graph tensors of a nest, also those inside ragged and sparse ones."""
    parts = tf.nest.flatten(keras.tree.flatten(nest), expand_composites=True)
    return [part for part in parts if tf.is_symbolic_tensor(part)]
