"""The copies of a model that `shrink` tries, trains and learns from."""

from morphtools._util import devices
from morphtools.channels.propagation import map_channels
from morphtools.data import datasets, model_inputs
from morphtools.errors import MorphtoolsError
from morphtools.frontend import keras_adapter
from morphtools.keras_compat import layer_kinds, libraries
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.surgery import optimizer_state, planning, surgery
from morphtools.surgery.plan import Edit
from morphtools.surgery.surgery import Surgery
from morphtools.teaching.teacher import Teacher
from morphtools.trainer import own_step

_ANY_SIZE = 256


def must_imitate(model: Model, element: Nest) -> bool:
    """Returns whether a batch has no labels, and the model no loss that does without them."""
    x, y, _ = datasets.unpacked(element)
    if y is not None or not libraries.is_compiled(model):
        return y is None
    has_loss = getattr(model, "loss", None) is not None
    if libraries.is_own(model, "train_step"):
        try:
            facts = own_step.rehearse(surgery.copy(model).model, element) if has_loss else None
        except MorphtoolsError:
            return True
        return facts is not None and "loss" in facts.events and not facts.has_labels
    if has_loss or libraries.is_own(model, "compute_loss"):
        return has_loss
    # The penalties on weights are there without a call, and are nothing to learn from.
    twin = surgery.copy(model).model
    model_inputs.example_shapes(model, x, "train")
    with devices.strategy_of(model).scope():
        twin(x, training=True)
        count = len(twin.losses)
        libraries.of(model).forget_losses(twin)
        return len(twin.losses) == count


def check_trainable(model: Model, needs_loss: bool) -> None:
    """Raises unless the model has something to train, and a loss if it needs one."""
    if needs_loss and not libraries.is_compiled(model):
        raise MorphtoolsError(
            f"shrink takes its loss and metrics from the model, and {model.name!r} is not "
            "compiled. Call model.compile(loss=..., metrics=...) first, or leave out the labels."
        )
    if not model.trainable_weights:
        raise MorphtoolsError(
            f"Model {model.name!r} has no trainable weights. Set model.trainable = True, or use "
            "morphtools.prune, which does not train."
        )


def in_precision(model: Model, policy: str) -> Model:
    """Copies a compiled model, with this dtype policy for all stock layers but the last."""
    if not libraries.is_layer_graph(model):
        raise MorphtoolsError(
            f"The precision of {model.name!r} cannot be changed, since its code may mix types. "
            "Build it under keras.mixed_precision.set_global_policy."
        )
    # The sizes that it leaves open have no bearing on a copy that keeps every channel.
    sizes = [tuple(size or _ANY_SIZE for size in each.shape[1:]) for each in model.inputs]
    graph = keras_adapter.trace(model, sizes)
    inner = [
        call.layer
        for call in graph.calls
        if call.parent is None and set(call.outputs).isdisjoint(graph.ends[1])
        if layer_kinds.kind(call.layer) and call.name not in {*graph.code, *graph.held_layers}
    ]
    parts = (part for layer in inner for part in libraries.sublayers(layer))
    edits = {id(part): Edit(policy=policy) for part in parts}
    shapes = planning.Shapes.whole(map_channels(graph))
    copying = surgery.apply(planning.plan(graph, shapes, edits), model)
    optimizer_state.compile_afresh(copying.model, model, copying.twins)
    return copying.model


def teacher_for(
    model: Model, batches: list[datasets.Batch], distill: bool | None
) -> Teacher | None:
    """Returns the teacher that `distill` asks for. None asks for one if the model is trained."""
    teacher = Teacher.of(to_evaluate(model), batches, pause_when_student_wins=distill is None)
    if distill and not teacher.knows_something:
        raise MorphtoolsError(
            f"Model {model.name!r} has nothing to teach: on the first batches its loss is "
            "not far below that of a constant predictor. Train it first, shuffle the data, "
            "or leave out distill."
        )
    return teacher if teacher.knows_something else None


def compile_to_evaluate(copying: Surgery, original: Model) -> None:
    """Compiles a copy with an optimizer that has no slots, which saves their memory."""
    optimizer = libraries.of(original).LIBRARY.optimizers.SGD()
    optimizer_state.compile_afresh(copying.model, original, copying.twins, optimizer)


def to_evaluate(model: Model) -> Model:
    """Returns a copy that is compiled in that way."""
    compile_to_evaluate(copying := surgery.copy(model), model)
    return copying.model
