"""Looks into the stages of a `tf.data.Dataset`, which TensorFlow keeps under private names."""

import re

import tensorflow as tf

_RANDOM_OP = re.compile(r'op: "(Random|Rng|Truncated|Multinomial|SampleDistorted|AssignVariable)')
_AUGMENTING_OP = re.compile(r"Random|Rng|TruncatedNormal|Multinomial|SampleDistorted")


def device(dataset: tf.data.Dataset) -> str:
    """Returns the device that a dataset was made on."""
    return dataset._variant_tensor.device


def sources(dataset: tf.data.Dataset) -> list[list[tf.Tensor]]:
    """Returns the tensors of each `from_tensor_slices` or `from_tensors` that a dataset reads."""
    return [list(each._tensors) for each in _stages(dataset) if hasattr(each, "_tensors")]


def is_shuffled(dataset: tf.data.Dataset) -> bool:
    """Returns whether a shuffle is among the stages of a dataset."""
    return any("Shuffle" in type(each).__name__ for each in _stages(dataset))


def has_random_maps(dataset: tf.data.Dataset) -> bool:
    """Returns whether a function among the stages of a dataset draws random numbers."""
    return any(_AUGMENTING_OP.search(op) and "Dataset" not in op for op in _op_types(dataset))


def has_python_maps(dataset: tf.data.Dataset) -> bool:
    """Returns whether a stage calls Python code, which cannot be looked into."""
    return any("PyFunc" in op for op in _op_types(dataset))


def with_own_order(dataset: tf.data.Dataset) -> tf.data.Dataset | None:
    """Returns a twin whose reading does not advance the dataset's shuffles, if there can be one."""
    if not is_shuffled(dataset):
        return dataset
    try:
        policy = tf.data.experimental.ExternalStatePolicy.IGNORE
        text = dataset._as_serialized_graph(external_state_policy=policy).numpy()
        for node in (graph := tf.compat.v1.GraphDef.FromString(text)).node:
            if node.op == "ShuffleDatasetV3":  # Its last input would share the count of passes.
                node.op = "ShuffleDataset"
                node.input.pop()
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    except tf.errors.OpError:
        return None
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def repeated_from(dataset: tf.data.Dataset, step: int, fills: bool) -> tf.data.Dataset | None:
    """Returns `dataset.repeat().skip(step)`, with the skip moved in front of the last maps.

    Args:
        fills: Whether a pass's short last batch is filled from the next pass.

    Returns:
        None where no map follows the last stage that chooses or orders the examples.
    """
    last, source, batch = [], dataset, None
    while _keeps_order(source) and not (batch is not None and _kind(source) == "Batch"):
        batch = source if _kind(source) == "Batch" else batch
        last.append(source)
        [source] = source._inputs()
    if batch is None or not any(hasattr(each, "_map_func") for each in last):
        return None
    size, count = int(batch._batch_size), int(source.cardinality())
    is_whole = count == tf.data.INFINITE_CARDINALITY or (count > 0 and count % size == 0)
    if 0 <= count < size or not (is_whole or fills or batch._drop_remainder):
        return None
    if batch._drop_remainder and not is_whole:
        if count < 0:
            return None
        source = source.take(count - count % size)
    # Fused with the repeat, a shuffle would give another order.
    options = tf.data.Options()
    options.experimental_optimization.shuffle_and_repeat_fusion = False
    rest = source.repeat().skip(step * size)
    for stage in reversed(last):
        if stage is batch:
            rest = rest.batch(size, drop_remainder=True)
        elif hasattr(stage, "_map_func"):
            rest = rest.map(stage._map_func._func, getattr(stage, "_num_parallel_calls", None))
    return rest.with_options(dataset.options().merge(options))


def _stages(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    return [dataset, *(stage for each in dataset._inputs() for stage in _stages(each))]


def _op_types(dataset: tf.data.Dataset) -> set[str]:
    functions = (each.function for stage in _stages(dataset) for each in stage._functions())
    graphs = [each.graph.as_graph_def() for each in functions]
    inner = (node for g in graphs for each in g.library.function for node in each.node_def)
    return {node.op for node in (*inner, *(node for each in graphs for node in each.node))}


def _kind(stage: tf.data.Dataset) -> str:
    return type(stage).__name__.strip("_").removesuffix("Dataset")


def _keeps_order(stage: tf.data.Dataset) -> bool:
    if _kind(stage) == "Map":
        # Its seeded draws repeat only if it sees every example. A parallel map's never do.
        return not _RANDOM_OP.search(str(stage._map_func.function.graph.as_graph_def()))
    return _kind(stage) in ("ParallelMap", "Batch", "Prefetch", "Options")
