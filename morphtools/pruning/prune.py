"""Removes channels from a model without training it."""

import os
from typing import Any

from morphtools.channels.structure import Structure
from morphtools.keras_compat.protocols import Model
from morphtools.pruning.pruner import Pruner
from morphtools.report.result import Result
from morphtools.selection.target import Budget


def prune(
    model: Model,
    budget: Budget | None = None,
    cost: str = "flops",
    score: str | None = None,
    round_to: int = 1,
    *,
    data: Any = None,
    validation_data: Any = None,
    max_drop: float | None = None,
    metric: str | None = None,
    quantize: str | None = None,
    file_format: str | None = None,
    uniform: bool = False,
    min_width: int = 1,
    factor: bool = True,
    structure: Structure | str | os.PathLike[str] | None = None,
    threshold: float | None = None,
    input_shape: Any = None,
    log_dir: str | os.PathLike[str] | None = None,
    verbose: bool = True,
    **options: Any,
) -> Result:
    """Returns a physically smaller copy of a model, with its weights.

    With a budget it removes the least useful channels until the cost fits. Given `data`, it ranks
    them by what they do for the outputs, factors layers where that does less harm, and refits what
    stays by least squares. With no data the result usually needs training. Without a budget it
    removes only dead channels. Gates are folded away. For several budgets, `Pruner` measures the
    data only once.

    Args:
        model: A model of Keras 3 or tf_keras, of any class. It is not changed. If it is
            compiled, so is the result, with the optimizer's state cut to fit.
        budget: An upper bound on the cost: up to 1 a share of the model's cost, above 1 absolute.
            Or several that all hold, as in {"flops": 0.5, "params": 0.4}.
        cost: What the budget counts: "flops", "params", "activations", "bit_ops", "latency",
            "tpu_cycles", or "time" as measured on `runtime`, whose budget can also be as "8ms".
            Or the "bytes" of the exported file, such as "40MB".
        score: What measures a channel's use: "gamma", "group_lasso" or "gate". By default the
            data does, and without it gamma where a layer has one and group_lasso elsewhere. The
            result's `score` says which.
        round_to: Layers that shrink keep a multiple of this many channels.
        data: A few hundred examples, as `predict` takes them. Any labels are ignored.
        validation_data: Other examples, for the result's `fidelity`, which is otherwise measured
            on a part of `data` that is set aside. With labels, as `evaluate` takes them, they also
            give a compiled model's metrics before and after.
        max_drop: In place of a budget: how much worse the metric may get, in its own units. With
            no labels it bounds the loss of fidelity. The result is the smallest model that was
            found within that.
        metric: The name of that metric, or a key of the fidelity. By default the first compiled
            one, or else the loss. With no labels it is "agreement", or else "r2".
        quantize: "int8" calibrates on `data`. Budgets of time and bytes, `max_drop` and all figures
            are then those of the quantized file, which the result's `export` writes.
        file_format: The file that those are of: ".tflite", the default, ".onnx" or ".keras".
        uniform: Cuts all blocks of a KerasHub model alike, so that it stays a plain preset.
        min_width: Layers that shrink keep at least this many channels.
        factor: Whether a layer may be split into two thin ones, where `data` shows that to do less
            harm than removing channels. `round_to` and `min_width` hold for its rank too.
        structure: The channels to keep and the ranks, or a file of them, in place of a budget.
        threshold: Removes every channel whose score is not above this. By default one with a low
            score goes only if the outputs do not need it.
        input_shape: The shape of one example, where the model leaves a size open.
        log_dir: A folder for `report.html`.
        verbose: Whether to show progress on standard error, while data is run or time measured.
        **options: As for `Regularizer`.

    Raises:
        BudgetError: The budget is below the lowest cost possible.
        RebuildError: The model cannot be rebuilt. The error holds the `structure` that was chosen.
        MorphtoolsError: The model has no channel that could be pruned, or the data does not fit
            it. The message says why.
    """
    pruner = Pruner(
        model,
        cost,
        score,
        round_to,
        data=data,
        validation_data=validation_data,
        quantize=quantize,
        file_format=file_format,
        uniform=uniform,
        min_width=min_width,
        factor=factor,
        structure=structure,
        threshold=threshold,
        input_shape=input_shape,
        log_dir=log_dir,
        verbose=verbose,
        **options,
    )
    return pruner.prune(budget, max_drop=max_drop, metric=metric)
