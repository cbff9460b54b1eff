"""Runs `shrink` and `demo`, and writes their files."""

import dataclasses
import math
import sys
import tempfile
from collections.abc import Mapping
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
from morphtools.cli.out_folder import OutFolder
from morphtools.cli.user_functions import runtime
from morphtools.costs.registry import COSTS
from morphtools.errors import MorphtoolsError, amount
from morphtools.io.save import save
from morphtools.keras_compat.protocols import Model
from morphtools.options import Options
from morphtools.pruning.result import Result
from morphtools.report import page, terminal
from morphtools.selection.target import Target
from morphtools.training import shrink as training
from morphtools.training.checkpoints import RunState, read_state
from morphtools.training.plan import Plan, Settings
from morphtools.training.timings import with_timings
from morphtools.training.workers import Workers, lost_worker_errors

METRICS_VERSION = 1
# configs/digits.yaml says the same, and a test holds the two together.
DEMO_SETTINGS = {"data": "morphtools.demo:digits", "budget": 0.25, "epochs": 30}

_MODEL, _STRUCTURE, _METRICS = "model.keras", "structure.json", "metrics.json"
_OUTPUTS = _MODEL, _STRUCTURE, page.NAME, _METRICS
_SEED = "seed.keras"


def demo(out: Location, overwrite: bool) -> None:
    """Trains the demo's model, saves it, and shrinks that file as `shrink` would."""
    with OutFolder(out, (_SEED, *_OUTPUTS), overwrite) as folder:
        folder.lock()
        folder.check()
        if not folder.resumes or not files.exists(join(out, _SEED)):
            print("Training a small ResNet on handwritten digits.", file=sys.stderr)
            keras.utils.set_random_seed(RunConfig.model_fields["seed"].default)
            model = demo_parts.trained_resnet()
            folder.begin()
            with folder.writing(_SEED) as path:
                save(model, path)
        print(f"Shrinking it to {DEMO_SETTINGS['budget']:.0%} of its FLOPs.", file=sys.stderr)
        config = RunConfig.model_validate({**DEMO_SETTINGS, "model": join(out, _SEED), "out": out})
        _carry_out(config, _connect(config), folder)


def dry_run(config: RunConfig, overwrite: bool, config_path: Location) -> None:
    """Makes every check that comes before a run's first step, and writes nothing."""
    _check_inputs(config, config_path)
    folder = OutFolder(config.out, _OUTPUTS, overwrite)
    folder.check()
    plan, _ = _plan(config, _connect(config), folder)
    if folder.resumes:
        read_state(folder.checkpoints, RunState(plan.identity(), "", plan.ramp))
    for frozen in plan.analysis.frozen:
        print(f"Kept whole: {frozen}.", file=sys.stderr)
    limit, manner = plan.limits[0], "with" if plan.teacher or plan.imitates else "without"
    method = "refit" if plan.choices()["refits"] else plan.method
    print(
        f"The model and the data fit. {plan.steps:,} steps would take the cost from "
        f"{amount(limit.full)} to {amount(limit.budget)} {plan.analysis.unit}, by the "
        f"{method} method, {manner} distillation.",
        file=sys.stderr,
    )


def shrink(config: RunConfig, overwrite: bool, config_path: Location) -> None:
    """Carries out a run config, or goes on with it, writes its files, and prints what changed."""
    _check_inputs(config, config_path)
    command = "Without --overwrite, the same command" if overwrite else "The same command"
    advice = f"{command} goes on from the last checkpoint."
    with OutFolder(config.out, _OUTPUTS, overwrite) as folder, lost_worker_errors(advice):
        if config.tpu is not None:
            folder.lock()  # To connect would reset the TPU under the run that has the folder.
        strategy = _connect(config)
        if config.tpu is None and Workers(strategy).is_chief:
            folder.lock()
        folder.check()
        _carry_out(config, strategy, folder)


def _carry_out(config: RunConfig, strategy: tf.distribute.Strategy, folder: OutFolder) -> None:
    plan, data = _plan(config, strategy, folder)
    model, workers = plan.model, Workers(strategy)
    if workers.is_chief:
        folder.begin()
    workers.any(False)  # The others must not resume a run that the chief is removing.
    checkpoints = folder.checkpoints if workers.is_chief else folder.find_checkpoints()
    result = training.carry_out(plan, checkpoints, str(folder.logs), True, folder.tag)

    if not workers.is_chief:
        # Saving reads variables, which all workers must do together.
        with tempfile.TemporaryDirectory() as scratch:
            save(result.model, join(scratch, _MODEL))
        return
    with folder.writing(_MODEL) as path:
        save(result.model, path)
        # The metrics file marks a finished run, so an old one goes first and the new one last.
        folder.remove(_METRICS)
    with folder.writing(_STRUCTURE) as path:
        result.structure.save(path)
    with folder.writing(page.NAME) as path:
        training.write_report(str(path.parent), plan, result, data)
    with folder.writing(_METRICS) as path:
        files.write_json(path, _metrics(model, result, config.cost, data))
    folder.finish()

    terminal.print_result(result, config.cost, model.count_params(), data)
    print(f"Wrote {', '.join(_OUTPUTS)} to {config.out}.")


def _check_inputs(config: RunConfig, config_path: Location) -> None:
    outputs = {files.canonical(join(config.out, name)) for name in _OUTPUTS}
    for kind, path in (("model", config.model), ("data", config.data), ("config", config_path)):
        if not isinstance(path, Function) and files.canonical(path) in outputs:
            raise MorphtoolsError(
                f"The result would replace the {kind} {path} itself. Choose another `out`."
            )


def _connect(config: RunConfig) -> tf.distribute.Strategy:
    return cloud.connect(
        config.tpu, devices=config.devices, zone=config.zone, project=config.project
    )


def _plan(
    config: RunConfig, strategy: tf.distribute.Strategy, folder: OutFolder
) -> tuple[Plan, str]:
    """Returns the run, and which data its model is evaluated on."""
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
        options=values_for(Options, exclude_none=True, exclude={"runtime"}),
    )
    if config.runtime is not None:
        settings.options["runtime"] = runtime(config.runtime)
    settings = with_timings(settings, model, folder.checkpoints if folder.resumes else None)
    if validation is None:
        plan = Plan(model, train, _evaluation_data(train, config), settings, is_held_out=False)
        return plan, "validation" if plan.imitates else "training"
    return Plan(model, train, validation, settings), "validation"


def _evaluation_data(train: Any, config: RunConfig) -> Any:
    is_bounded = config.steps_per_epoch is not None and hasattr(train, "take")
    return train.take(config.steps_per_epoch) if is_bounded else train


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
        **({"timing": result.timing._asdict()} if result.timing else {}),
        "output_shift": result.output_shift,
        "frozen": [dataclasses.asdict(each) for each in result.frozen],
        "history": [finite(epoch) for epoch in result.history],
    }
