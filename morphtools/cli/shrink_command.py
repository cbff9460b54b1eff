"""Runs `shrink` and `demo`, and writes their files."""

import dataclasses
import math
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from morphtools import cloud
from morphtools import demo as demo_parts
from morphtools._util import files
from morphtools._util.files import Location, join
from morphtools.cli.config import Function, RunConfig
from morphtools.cli.data_source import load_data
from morphtools.cli.model_source import load_model
from morphtools.costs.registry import COSTS
from morphtools.errors import MorphtoolsError, amount
from morphtools.io.save import save
from morphtools.keras_compat.protocols import Model
from morphtools.options import Options
from morphtools.pruning.result import Result
from morphtools.report import page, terminal
from morphtools.selection.target import Target
from morphtools.training import shrink as training
from morphtools.training.plan import Plan, Settings
from morphtools.training.workers import Workers

METRICS_VERSION = 1
# configs/digits.yaml says the same, and a test holds the two together.
DEMO_SETTINGS = {"data": "morphtools.demo:digits", "budget": 0.25, "epochs": 30}

_MODEL, _STRUCTURE, _METRICS = "model.keras", "structure.json", "metrics.json"
_OUTPUTS = _MODEL, _STRUCTURE, page.NAME, _METRICS
_SEED, _CHECKPOINTS, _LOGS = "seed.keras", "checkpoints", "tensorboard"


def demo(out: Location, overwrite: bool) -> None:
    """Trains the demo's model, saves it, and shrinks that file as `shrink` would."""
    if not _claim(out, (_SEED, *_OUTPUTS), overwrite):
        print("Training a small ResNet on handwritten digits.", file=sys.stderr)
        keras.utils.set_random_seed(RunConfig.model_fields["seed"].default)
        save(demo_parts.trained_resnet(), join(out, _SEED))
    print(f"Shrinking it to {DEMO_SETTINGS['budget']:.0%} of its FLOPs.", file=sys.stderr)
    config = RunConfig.model_validate({**DEMO_SETTINGS, "model": join(out, _SEED), "out": out})
    shrink(config, overwrite)


def dry_run(config: RunConfig, overwrite: bool) -> None:
    """Makes every check that comes before a run's first step, and writes nothing."""
    plan, _ = _plan(config, overwrite, may_write=False)
    for frozen in plan.analysis.frozen:
        print(f"Kept whole: {frozen}.", file=sys.stderr)
    limit, manner = plan.limits[0], "with" if plan.teacher else "without"
    print(
        f"The model and the data fit. {plan.steps:,} steps would take the cost from "
        f"{amount(limit.full)} to {amount(limit.budget)} {plan.analysis.unit}, by the "
        f"{plan.method} method, {manner} distillation.",
        file=sys.stderr,
    )


def shrink(config: RunConfig, overwrite: bool) -> None:
    """Carries out a run config, or goes on with it, writes its files, and prints what changed."""
    out, checkpoints, logs = config.out, join(config.out, _CHECKPOINTS), join(config.out, _LOGS)
    plan, data = _plan(config, overwrite, may_write=True)
    model, workers = plan.model, Workers(plan.model.distribute_strategy)
    # The curves of the run that this one replaces would be drawn into its own.
    for path in _old_events(logs) if workers.is_chief and not _resumes(out) else ():
        tf.io.gfile.remove(path)
    result = training.carry_out(plan, checkpoints, logs, verbose=True)

    if not workers.is_chief:
        # Saving reads variables, which all workers must do together.
        with tempfile.TemporaryDirectory() as folder:
            save(result.model, join(folder, _MODEL))
        return
    # The metrics file marks a finished run, so an old one goes first and the new one comes last.
    _remove(join(out, _METRICS))
    save(result.model, join(out, _MODEL))
    result.structure.save(join(out, _STRUCTURE))
    training.write_report(str(out), plan, result, data)
    files.write_json(join(out, _METRICS), _metrics(model, result, config.cost, data))
    # First the file that names the last checkpoint, so that a part of one is never resumed.
    _remove(join(checkpoints, "checkpoint"))
    tf.io.gfile.rmtree(checkpoints)
    files.remove_drafts(out, _OUTPUTS)

    terminal.print_result(result, config.cost, model.count_params(), data)
    print(f"Wrote {', '.join(_OUTPUTS)} to {out}.")


def _plan(config: RunConfig, overwrite: bool, may_write: bool) -> tuple[Plan, str]:
    """Returns the run, and which data its model is evaluated on."""
    if not isinstance(config.model, Function) and (
        files.canonical(config.model) == files.canonical(join(config.out, _MODEL))
    ):
        raise MorphtoolsError(
            f"The result would replace the model {config.model} itself. Choose another `out`."
        )
    strategy = cloud.connect(
        config.tpu, devices=config.devices, zone=config.zone, project=config.project
    )
    _claim(config.out, _OUTPUTS, overwrite, may_write and Workers(strategy).is_chief)
    keras.utils.set_random_seed(config.seed)
    with strategy.scope():
        model = load_model(config)
    # Again, so that the run is the same whether the model was loaded or trained just now.
    keras.utils.set_random_seed(config.seed)
    train, validation = load_data(config, model)

    def values_for(kind: type, **options: Any) -> dict[str, Any]:
        return config.model_dump(include={f.name for f in dataclasses.fields(kind)}, **options)

    settings = Settings(
        Target(**values_for(Target)),
        **values_for(Settings),
        options=values_for(Options, exclude_none=True),
    )
    if validation is None:
        return Plan(model, train, _evaluation_data(train, config), settings), "training"
    return Plan(model, train, validation, settings), "validation"


def _old_events(folder: Location) -> list[Location]:
    names = tf.io.gfile.listdir(folder) if tf.io.gfile.isdir(folder) else []
    return [join(folder, name) for name in names if name.startswith("events.out.tfevents.")]


def _resumes(out: Location) -> bool:
    return tf.io.gfile.exists(join(join(out, _CHECKPOINTS), "checkpoint"))


def _remove(path: Location) -> None:
    if tf.io.gfile.exists(path):
        tf.io.gfile.remove(path)


def _evaluation_data(train: Any, config: RunConfig) -> Any:
    is_bounded = config.steps_per_epoch is not None and hasattr(train, "take")
    return train.take(config.steps_per_epoch) if is_bounded else train


def _claim(out: Location, names: Sequence[str], overwrite: bool, writes: bool = True) -> bool:
    """Makes sure that the run will be able and allowed to write, and returns whether it resumes."""
    resumes = _resumes(out)
    existing = [name for name in names if tf.io.gfile.exists(join(out, name))]
    if existing and not overwrite and not resumes:
        raise MorphtoolsError(
            f"{out} already holds {', '.join(existing)}. Choose another folder with --out, or "
            "pass --overwrite."
        )
    if writes:
        files.check_writable(out)
    return resumes


def _metrics(model: Model, result: Result, cost: str, evaluated_on: str) -> dict[str, Any]:
    def finite(logs: Mapping[str, float]) -> dict[str, float | None]:
        return {name: value if math.isfinite(value) else None for name, value in logs.items()}

    def side(model: Model, amount: float, logs: Mapping[str, float]) -> dict[str, Any]:
        flops = {"flops": round(amount)} if cost == "flops" else {}
        return {"cost": amount, **flops, "params": model.count_params(), "metrics": finite(logs)}

    return {
        "format": "morphtools.metrics",
        "version": METRICS_VERSION,
        "cost": cost,
        "unit": COSTS[cost].unit,
        "budget": result.budget,
        "evaluated_on": evaluated_on,
        "before": side(model, result.cost_before, result.metrics_before),
        "after": side(result.model, result.cost_after, result.metrics_after),
        "output_shift": result.output_shift,
        "frozen": [dataclasses.asdict(each) for each in result.frozen],
        "history": [finite(epoch) for epoch in result.history],
    }
