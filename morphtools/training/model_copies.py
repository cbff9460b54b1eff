"""What `shrink` sets up before its first step."""

import hashlib
from typing import Any

import numpy as np

from morphtools.errors import MorphtoolsError
from morphtools.frontend import keras_adapter
from morphtools.keras_compat import layer_kinds, libraries
from morphtools.keras_compat.protocols import Model
from morphtools.surgery import gate_edits, optimizer_state
from morphtools.surgery.edits import Edit
from morphtools.surgery.surgery import Surgery, copy
from morphtools.training import data_checks, own_step, step_hooks
from morphtools.training.loop import Loop
from morphtools.training.teacher import Teacher

_ANY_SIZE = 256


def must_imitate(model: Model, element: Any) -> bool:
    """Returns whether a batch has no labels, and the model no loss that does without them."""
    x, y, _ = own_step.unpacked(element)
    if y is not None or not optimizer_state.is_compiled(model):
        return y is None
    has_loss = getattr(model, "loss", None) is not None
    if step_hooks.is_own(model, "train_step"):
        try:
            facts = own_step.rehearse(own_step.whole_copy(model), element) if has_loss else None
        except MorphtoolsError:
            return True
        return facts is not None and "loss" in facts.events and not facts.has_labels
    if has_loss or step_hooks.is_own(model, "compute_loss"):
        return has_loss
    # The penalties on weights are there without a call, and are nothing to learn from.
    twin = own_step.whole_copy(model)
    data_checks.example_shapes(model, x, "train")
    with model.distribute_strategy.scope():
        twin(x, training=True)
        count = len(twin.losses)
        libraries.of(model).forget_losses(twin)
        return len(twin.losses) == count


def check_trainable(model: Model, needs_loss: bool) -> None:
    """Raises unless the model has something to train, and a loss if it needs one."""
    if needs_loss and not optimizer_state.is_compiled(model):
        raise MorphtoolsError(
            f"shrink takes its loss and metrics from the model, and {model.name!r} is not "
            "compiled. Call model.compile(loss=..., metrics=...) first, or leave out the labels."
        )
    if not model.trainable_weights:
        raise MorphtoolsError(
            f"Model {model.name!r} has no trainable weights. Set model.trainable = True, or use "
            "morphtools.prune, which does not train."
        )


def working_copy(graph: keras_adapter.KerasGraph, with_gates: bool) -> Surgery:
    """Copies the whole model, for the run to train."""
    return gate_edits.gated_copy(graph) if with_gates else copy(graph)


def in_precision(model: Model, policy: str) -> Any:
    """Copies a compiled model, with this dtype policy for all stock layers but the last."""
    if not libraries.is_layer_graph(model):
        raise MorphtoolsError(
            f"The precision of {model.name!r} cannot be changed, since its code may mix types. "
            "Build it under keras.mixed_precision.set_global_policy."
        )
    # The sizes that it leaves open have no bearing on a copy that keeps every channel.
    shapes = [tuple(size or _ANY_SIZE for size in each.shape[1:]) for each in model.inputs]
    graph = keras_adapter.trace(model, shapes)
    inner = [
        call.layer
        for call in graph.calls
        if call.parent is None and set(call.outputs).isdisjoint(graph.ends[1])
        if layer_kinds.kind(call.layer) and call.name not in {*graph.code, *graph.held_layers}
    ]
    parts = (part for layer in inner for part in libraries.sublayers(layer))
    copying = copy(graph, extra={id(part): Edit(policy=policy) for part in parts})
    optimizer_state.compile_afresh(copying.model, model, copying.twins)
    return copying.model


def plain_loop(graph: keras_adapter.KerasGraph, batch: Any) -> Loop:
    """Returns the steps of a copy with no new gates."""
    return Loop(_plain_copy(graph), batch)


def teacher_for(
    graph: keras_adapter.KerasGraph, batches: list[Any], distill: bool | None
) -> Teacher | None:
    """Returns the teacher that `distill` asks for. None asks for one if the model is trained."""
    teacher = Teacher(_plain_copy(graph), batches, gives_way=distill is None)
    if distill and not teacher.knows_something:
        raise MorphtoolsError(
            f"Model {graph.model.name!r} has nothing to teach: on the first batches its loss is "
            "not far below that of a constant predictor. Train it first, shuffle the data, "
            "or leave out distill."
        )
    return teacher if teacher.knows_something else None


def compile_to_evaluate(copying: Surgery, original: Model) -> None:
    """Compiles a copy with an optimizer that has no slots, which saves their memory."""
    optimizer = libraries.of(original).LIBRARY.optimizers.SGD()
    optimizer_state.compile_afresh(copying.model, original, copying.twins, optimizer)


def _plain_copy(graph: keras_adapter.KerasGraph) -> Any:
    copying = working_copy(graph, with_gates=False)
    compile_to_evaluate(copying, graph.model)
    return copying.model


def digest(model: Model) -> str:
    """Returns a fingerprint of a model's weights."""
    hashed = hashlib.sha256()
    for weight in libraries.weights_of(model):
        hashed.update(np.asarray(weight.numpy()).tobytes())
    return hashed.hexdigest()
