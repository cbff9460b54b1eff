"""A model as a converter takes it: one function, with names for its inputs and outputs."""

import posixpath
from collections.abc import Mapping, Sequence

import keras
import tensorflow as tf

from morphtools.frontend import keras_adapter
from morphtools.graph.flat import PRODUCT_OPS, all_nodes
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.runtimes import program


class Source:
    """One trace of a model.

    Args:
        specs: Those of a batch, nested as the model takes them. A size that varies is open.
    """

    def __init__(self, model: Model, specs: Nest) -> None:
        self.model = model
        self.graph = keras_adapter.trace_at(model, specs)
        self.program = program.of_model(self.graph, self.graph.batch_size)
        self.inputs = _input_names(model, specs)
        self.outputs = _output_names(model, self.graph.output_keys, len(self.graph.ends[1]))
        self.function = self.program.trace()
        # Two traces of a model name their ops alike.
        self._nodes = {node.op.name: node for node in all_nodes(self.graph.nodes)}
        for tensor, value in zip(self.function.outputs, self.graph.ends[1], strict=True):
            self._nodes[tensor.op.name] = value.node
        self._scopes = {posixpath.dirname(name): node.layer for name, node in self._nodes.items()}

    def layer_of(self, names: Sequence[str]) -> str:
        """Returns the layer behind an op that a converter has made of the ops of these names."""
        known = [self._nodes[name] for name in names if name in self._nodes]
        for node in sorted(known, key=lambda each: each.type not in PRODUCT_OPS):
            if node.layer:
                return node.layer
        scope = names[0]
        while scope := posixpath.dirname(scope):
            if self._scopes.get(scope):
                return self._scopes[scope]
        return names[0]

    def open_specs(self) -> list[tf.TensorSpec]:
        """Returns flat specs in which every size is open that the model leaves open."""
        specs = self.program.specs
        shapes = [[None, *each.shape[1:]][: len(each.shape)] for each in specs]
        if libraries.is_layer_graph(self.model):
            declared = keras.tree.flatten(libraries.of(self.model).input_structure(self.model))
            shapes = [list(each.shape) for each in declared]
        return [tf.TensorSpec(shape, each.dtype) for shape, each in zip(shapes, specs, strict=True)]


def _input_names(model: Model, specs: Nest) -> list[str]:
    paths = [path for path, _ in keras.tree.flatten_with_path(specs)]
    if isinstance(specs, Mapping):
        return ["_".join(map(str, path)) for path in paths]
    if libraries.is_layer_graph(model):
        declared = keras.tree.flatten(libraries.of(model).input_structure(model))
        return [libraries.origin(each)[0].name for each in declared]
    return ["inputs"] if len(paths) == 1 else [f"input_{i + 1}" for i in range(len(paths))]


def _output_names(model: Model, keys: Sequence[str], count: int) -> list[str]:
    graph = libraries.of(model).layer_graph(model)
    names = keys or getattr(graph, "output_names", None) or ()
    if len(set(names)) == len(names) == count:
        return list(map(str, names))
    return [f"output_{i + 1}" for i in range(count)]
