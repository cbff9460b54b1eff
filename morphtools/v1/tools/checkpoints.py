"""Carries the weights of a v1 checkpoint over to the narrower model."""

import itertools
import os
import warnings
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import tensorflow as tf

from morphtools import tpu_util
from morphtools.channels.channel_map import Axis
from morphtools.channels.structure import Structure
from morphtools.costs.network import Network
from morphtools.errors import MorphtoolsError, abridge, cause_of, sentence
from morphtools.frontend import batch_norms, dispatch, tensor_adapter
from morphtools.frontend.tensor_adapter import TensorGraph
from morphtools.graph.flat import Node, weight_behind
from morphtools.surgery.weight_slices import Kept, kept_parts, take
from morphtools.tf1_graphs.correction import EXACT, Arrays, Batch, Correction, vanished
from morphtools.tf1_graphs.inference import name_of
from morphtools.v1.network_regularizers._base import Ops
from morphtools.v1.tools import _layers

# A batch norm in training mode does not read these, so they follow the layer's other weights.
_STATISTICS = ("moving_mean", "moving_variance", "moving_stddev")
# The names of slots that stand in for their weights in evaluation.
_AVERAGES = ("exponentialmovingaverage", "ema")
_MOST_BATCHES = 200


def prune_checkpoint(
    output_boundary: Ops,
    structure: _layers.Widths,
    checkpoint: str,
    out: str,
    batches: Iterable[Batch] | Batch | None = None,
) -> str:
    """Writes the checkpoint that a model built at the structure's widths restores.

    What the removed channels passed on is folded into the next bias or moving mean. If the outputs
    change all the same, a warning says by how much. Optimizer slots and moving averages are cut
    with their weights. All else is copied.

    Args:
        output_boundary: The last ops of the wide model: of all its heads.
        structure: From `StructureExporter.get_structure`, or the path that it was saved to.
        checkpoint: The wide model's checkpoint, as a prefix or a folder.
        out: The prefix of the new checkpoint.
        batches: Examples on which to refit the kernels by least squares, and to measure the
            batch-norm statistics again: feed dicts, or arrays for the model's one input. The first
            200 batches are used.

    Returns:
        `out`, to give to `Saver.restore`.
    """
    structure = _layers.read_widths(structure)
    if not isinstance(structure, Structure):
        raise MorphtoolsError(
            "Alive counts do not say which channels were kept. Pass the result of "
            "StructureExporter.get_structure, or the file that its save method wrote."
        )
    outputs = dispatch.output_tensors(output_boundary)
    graph = tensor_adapter.from_tensors(outputs, keep_outputs=False)
    tensor_adapter.assume_sizes(graph, outputs[0])
    network = Network.of(graph)
    keep = structure.to_mask(_layers.layers_by_name(network.products), network.channels)
    keep &= _built(network, keep)
    variables = outputs[0].graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
    norms = batch_norms.find(graph, {each.name: each for each in variables})

    checkpoint, out = os.fspath(checkpoint), os.fspath(out)
    arrays, dtypes = _read(checkpoint)
    if tf.io.gfile.exists(f"{out}.index"):
        raise MorphtoolsError(f"There is a checkpoint at {out} already. Choose another prefix.")
    shapes = {name: np.shape(array) for name, array in arrays.items()}
    cuts = _cuts(network, norms, keep, shapes, checkpoint)
    owners = {name: _owner(name, cuts) for name in arrays}
    owners = {name: w for name, w in owners.items() if shapes.get(w) == shapes[name]}
    if not keep.all():
        slots = (name for name in owners if name.rpartition("/")[2].lower() in _AVERAGES)
        averages = {owners[name]: name for name in slots}
        arrays |= _corrected(network, norms, keep, arrays, averages, _listed(batches))
    _save({k: take(v, cuts.get(owners.get(k, ""), {})) for k, v in arrays.items()}, dtypes, out)
    return out


def _built(network: Network[TensorGraph], keep: np.ndarray) -> np.ndarray:
    """Returns the mask without the channels whose layers all vanish for want of inputs."""
    gone, built = vanished(network, keep), np.ones_like(keep)
    for each in sorted(network.products, key=lambda each: each.node not in gone):
        if isinstance(each.outputs, Axis) and not each.is_channelwise:
            built[each.outputs.ids] = each.node not in gone
    for group in network.channels.frozen:
        built[network.channels.span(group)] = True
    return built


def _cuts(
    network: Network[TensorGraph],
    norms: Mapping[Node, batch_norms.Norm],
    keep: np.ndarray,
    shapes: Mapping[str, tuple[int, ...]],
    checkpoint: str,
) -> dict[str, Kept]:
    """Returns the part that stays of each of the model's variables."""
    parts, cuts = kept_parts(network.channels, keep), {}
    for weight, kept in parts.items():
        name = name_of(weight.variable)
        if shapes.get(name) != weight.shape:
            raise MorphtoolsError(
                f"{checkpoint} is not of this model. Expected {name} of shape {weight.shape}, "
                f"found {shapes.get(name, 'no such variable')}."
            )
        cuts[name] = kept
        siblings = (f"{name.rpartition('/')[0]}/{each}" for each in _STATISTICS)
        cuts |= {each: kept for each in siblings if shapes.get(each) == weight.shape}
    for norm in norms.values():
        axis = network.channels.axis(norm.data, norm.axis)
        for name in map(name_of, norm.moving):
            cuts.setdefault(name, {0: np.flatnonzero(keep[axis.ids])} if axis else {})
    for node in network.graph.nodes:
        # A gate in training keeps the mask that it drew in a variable.
        if node.type == "Gate" and (logits := weight_behind(node.inputs[0])):
            mirror = tpu_util.var_store.get(node.op.inputs[2])
            if mirror is not None:
                cuts[mirror.op.name] = parts[logits]
    return cuts


def _listed(batches: Iterable[Batch] | Batch | None) -> list[Batch] | None:
    if batches is None:
        return None
    if isinstance(batches, Mapping | np.ndarray):
        return [batches]
    is_usable = isinstance(batches, Iterable) and not isinstance(batches, tf.data.Dataset)
    if not is_usable or not (found := list(itertools.islice(batches, _MOST_BATCHES))):
        raise MorphtoolsError(
            f"batches must hold at least one feed dict or array, found {batches!r}. For a "
            "dataset or a pipeline, pass the arrays that it gives."
        )
    return found


def _corrected(
    network: Network[TensorGraph],
    norms: Mapping[Node, batch_norms.Norm],
    keep: np.ndarray,
    arrays: Arrays,
    averages: Mapping[str, str],
    batches: list[Batch] | None,
) -> Arrays:
    """Returns the variables that make up for the removed channels, and warns of what is left."""
    config = tf.compat.v1.ConfigProto()
    config.gpu_options.allow_growth = True
    rewrites = config.graph_options.rewrite_options
    rewrites.cpu_layout_conversion = rewrites.NCHW_TO_NHWC
    try:
        with tf.Graph().as_default(), tf.compat.v1.Session(config=config):
            correction = Correction(network, norms, keep, batches)
            new = correction.apply(arrays, fixed={})
            left = {"outputs": correction.remainder(arrays, arrays | new)}
            if averages:
                # They are a second model, which shares the variables that have no average.
                wide = arrays | {name: arrays[slot] for name, slot in averages.items()}
                shared = {k: v for k, v in (arrays | new).items() if k not in averages}
                own = correction.apply(wide, fixed=shared)
                narrow = wide | shared | own
                left["outputs under its moving averages"] = correction.remainder(wide, narrow)
                new |= {averages[name]: array for name, array in own.items()}
        if not all(np.isfinite(each).all() for each in new.values()):
            raise ValueError("its activations are not finite")
    except MorphtoolsError:
        raise
    except (tf.errors.OpError, KeyError, TypeError, ValueError) as error:
        cause = sentence(cause_of(error))
        if batches is not None:
            raise MorphtoolsError(
                f"The model does not run on batches: {cause} Each batch must feed all its inputs."
            ) from error
        warnings.warn(
            "What the removed channels passed on is lost, because the model does not run on "
            f"made-up inputs: {cause} Pass batches, or train the narrower model.",
            stacklevel=3,
        )
        return {}
    ends = (network.channels.values.get(each, {}) for each in network.graph.ends[1])
    if not all(keep[axis.ids].all() for axes in ends for axis in axes.values()):
        warnings.warn(
            "The structure removes channels of the output boundary. If those are logits, put their "
            "layer on regularizer_blacklist.",
            stacklevel=3,
        )
    if moved := [f"{k} by up to {v:.2%}" for k, v in left.items() if not v <= EXACT]:
        unfolded = abridge(map(repr, dict.fromkeys(correction.unfolded)))
        warnings.warn(
            f"On {'the given batches' if batches else 'made-up inputs'}, the cut moves the model's "
            f"{' and its '.join(moved)} of their largest magnitude. "
            + (f"No bias or moving mean takes what is lost at {unfolded}. " if unfolded else "")
            + "No fold is exact where a layer pads, or a removed channel varies. "
            + ("Check its accuracy." if batches else "Pass batches to correct more of it."),
            stacklevel=3,
        )
    return new


def _read(checkpoint: str) -> tuple[Arrays, dict[str, tf.DType]]:
    try:
        reader = tf.train.load_checkpoint(checkpoint)
        dtypes = reader.get_variable_to_dtype_map()
        return {name: reader.get_tensor(name) for name in dtypes}, dtypes
    except (tf.errors.OpError, ValueError) as error:
        raise MorphtoolsError(f"Cannot read a checkpoint at {checkpoint}: {error}") from error


def _owner(name: str, weights: Collection[str]) -> str:
    """Finds the weight that a variable is, or is a slot of: "scope/<weight>/Adam" and the like."""
    if name in weights:
        return name
    parts = name.split("/")
    # Only a slot's own suffix can follow the weight's name, so at least one part does.
    spans = ["/".join(parts[a:b]) for b in range(len(parts)) for a in range(b)]
    return max((span for span in spans if span in weights), key=len, default="")


def _save(arrays: Arrays, dtypes: dict[str, tf.DType], out: str) -> None:
    tf.io.gfile.makedirs(os.path.dirname(out) or ".")
    # SaveV2 writes to temporary files and renames them, the index last.
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        feeds = {tf.compat.v1.placeholder(dtypes[name]): array for name, array in arrays.items()}
        save = tf.raw_ops.SaveV2(
            prefix=out, tensor_names=[*arrays], shape_and_slices=[""] * len(feeds), tensors=[*feeds]
        )
        session.run(save, feeds)
