"""Carries the weights of a v1 checkpoint over to the narrower model."""

import os
from typing import Any

import numpy as np
import tensorflow as tf

from morphtools import tpu_util
from morphtools.channels.structure import Structure
from morphtools.costs.network import Network
from morphtools.errors import MorphtoolsError
from morphtools.graph.flat import weight_behind
from morphtools.surgery.weight_slices import Kept, kept_parts, take
from morphtools.v1.network_regularizers._base import Ops, flat_graph
from morphtools.v1.tools import _layers

# A batch norm in training mode does not read these, so they follow the layer's other weights.
_STATISTICS = ("moving_mean", "moving_variance")


def prune_checkpoint(output_boundary: Ops, structure: Any, checkpoint: str, out: str) -> str:
    """Writes the checkpoint that a model built at the structure's widths restores.

    Optimizer slots and moving averages are cut with their weights. All else is copied.

    Args:
        output_boundary: The last ops of the wide model: of all its heads.
        structure: From `StructureExporter.get_structure`, or the path that it was saved to.
        checkpoint: The wide model's checkpoint, as a prefix or a folder.
        out: The prefix of the new checkpoint.

    Returns:
        `out`, to give to `Saver.restore`.
    """
    structure = _layers.read_widths(structure)
    if not isinstance(structure, Structure):
        raise MorphtoolsError(
            "Alive counts do not say which channels were kept. Pass the result of "
            "StructureExporter.get_structure, or the file that its save method wrote."
        )
    graph = flat_graph(output_boundary)
    network = Network.of(graph)
    channels = network.channels
    layers = _layers.layers_by_name(network.products)
    parts = kept_parts(channels, structure.to_mask(layers, channels))

    checkpoint, out = os.fspath(checkpoint), os.fspath(out)
    reader = _open(checkpoint)
    if tf.io.gfile.exists(f"{out}.index"):
        raise MorphtoolsError(f"There is a checkpoint at {out} already. Choose another prefix.")
    shapes = {name: tuple(shape) for name, shape in reader.get_variable_to_shape_map().items()}
    cuts: dict[str, Kept] = {}
    for weight, kept in parts.items():
        name = weight.variable.name.rpartition(":")[0]
        if shapes.get(name) != weight.shape:
            raise MorphtoolsError(
                f"{checkpoint} is not of this model. Expected {name} of shape {weight.shape}, "
                f"found {shapes.get(name, 'no such variable')}."
            )
        cuts[name] = kept
        siblings = (f"{name.rpartition('/')[0]}/{each}" for each in _STATISTICS)
        cuts |= {each: kept for each in siblings if shapes.get(each) == weight.shape}

    for node in graph.nodes:
        # A gate in training keeps the mask that it drew in a variable.
        if node.type == "Gate" and (logits := weight_behind(node.inputs[0])):
            mirror = tpu_util.var_store.get(node.op.inputs[2])
            if mirror is not None and mirror.op.name in shapes:
                cuts[mirror.op.name] = parts[logits]

    arrays = {}
    for name, shape in shapes.items():
        owner = _owner(name, cuts)
        is_cut = owner is not None and shapes[owner] == shape
        arrays[name] = take(reader.get_tensor(name), cuts[owner] if owner and is_cut else {})
    _save(arrays, reader.get_variable_to_dtype_map(), out)
    return out


def _open(checkpoint: str) -> Any:
    try:
        return tf.train.load_checkpoint(checkpoint)
    except (tf.errors.OpError, ValueError) as error:
        raise MorphtoolsError(f"Cannot read a checkpoint at {checkpoint}: {error}") from error


def _owner(name: str, weights: dict[str, Kept]) -> str | None:
    """Finds the weight that a variable is, or is a slot of: "scope/<weight>/Adam" and the like."""
    if name in weights:
        return name
    parts = name.split("/")
    # Only a slot's own suffix can follow the weight's name, so at least one part does.
    spans = ["/".join(parts[a:b]) for b in range(len(parts)) for a in range(b)]
    return max((span for span in spans if span in weights), key=len, default=None)


def _save(arrays: dict[str, np.ndarray], dtypes: dict[str, tf.DType], out: str) -> None:
    tf.io.gfile.makedirs(os.path.dirname(out) or ".")
    # SaveV2 writes to temporary files and renames them, the index last.
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        feeds = {tf.compat.v1.placeholder(dtypes[name]): array for name, array in arrays.items()}
        save = tf.raw_ops.SaveV2(
            prefix=out, tensor_names=[*arrays], shape_and_slices=[""] * len(feeds), tensors=[*feeds]
        )
        session.run(save, feeds)
