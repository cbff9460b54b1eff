"""Runs `shrink` and `demo`, and writes their files."""

import dataclasses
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
from morphtools.cloud.strategy import is_shared
from morphtools.costs.registry import COSTS
from morphtools.errors import MorphtoolsError, amount, printable
from morphtools.io.save import save
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model
from morphtools.on_jax import distribution, entry
from morphtools.options import Options
from morphtools.report import page
from morphtools.report.result import Result, print_result
from morphtools.selection.target import Target
from morphtools.shrinking import shrink as training
from morphtools.shrinking.settings import Settings
from morphtools.shrinking.setup import Setup, prepare
from morphtools.shrinking.state import stored_timings
from morphtools.trainer.checkpoints import read_state
from morphtools.trainer.workers import Workers, lost_worker_errors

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
        _carry_out(config, _connect(config), folder, resume=False)


def dry_run(config: RunConfig, overwrite: bool, config_path: Location, resume: bool) -> None:
    """Makes every check that comes before a run's first step, and writes nothing."""
    _check_inputs(config, config_path)
    folder = OutFolder(config.out, _OUTPUTS, overwrite)
    folder.check()
    # To connect would reset a TPU, or join the workers, of a job that may be running.
    is_apart = is_shared(config.tpu, config.devices, config.zone, config.project)
    if _is_on_jax():
        distribution.check(config.tpu)
        is_apart = True
    if is_apart:
        print("No TPU or worker is contacted, so this checks for one replica.", file=sys.stderr)
    strategy = tf.distribute.get_strategy() if is_apart else _connect(config)
    setup = _prepare(config, strategy, folder)
    if folder.resumes:
        read_state(folder.checkpoints, setup.new_state(libraries.digest(setup.model)), resume)
    for frozen in (found := setup.findings).frozen:
        print(f"Kept whole: {printable(frozen)}.", file=sys.stderr)
    manner = "with" if setup.engine.teacher or setup.imitates else "without"
    method = "refit" if found.refits else found.method
    print(
        f"The model and the data fit. {setup.steps:,} steps would take the cost from "
        f"{amount(found.full_cost)} to {amount(found.budget)} {found.unit}, by the "
        f"{method} method, {manner} distillation.",
        file=sys.stderr,
    )


def shrink(config: RunConfig, overwrite: bool, config_path: Location, resume: bool) -> None:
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
        _carry_out(config, strategy, folder, resume)


def _carry_out(
    config: RunConfig, strategy: tf.distribute.Strategy, folder: OutFolder, resume: bool
) -> None:
    setup = _prepare(config, strategy, folder)
    if setup.evaluated_on == "training":
        setup.feed.prefix = page.FITTED
    model, workers = setup.model, Workers(strategy)
    if workers.is_chief:
        folder.begin()
    workers.any(False)  # The others must not resume a run that the chief is removing.
    checkpoints = folder.checkpoints if workers.is_chief else folder.find_checkpoints()
    result = training.carry_out(setup, checkpoints, str(folder.logs), True, folder.tag, resume)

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
        training.write_report(str(path.parent), setup, result)
    with folder.writing(_METRICS) as path:
        files.write_json(path, _metrics(model, result, config.cost))
    folder.finish()

    print_result(result)
    print(f"Wrote {', '.join(_OUTPUTS)} to {printable(config.out)}.")


def _check_inputs(config: RunConfig, config_path: Location) -> None:
    outputs = {files.canonical(join(config.out, name)) for name in _OUTPUTS}
    for kind, path in (("model", config.model), ("data", config.data), ("config", config_path)):
        if not isinstance(path, Function) and files.canonical(path) in outputs:
            raise MorphtoolsError(
                f"The result would replace the {kind} {path} itself. Choose another `out`."
            )


def _is_on_jax() -> bool:
    return keras.backend.backend() == "jax"


def _connect(config: RunConfig) -> tf.distribute.Strategy:
    if _is_on_jax():
        is_shared(config.tpu, config.devices, config.zone, config.project)  # Checks them.
        distribution.start(config.tpu, config.devices)
        return tf.distribute.get_strategy()
    return cloud.connect(
        config.tpu, devices=config.devices, zone=config.zone, project=config.project
    )


def _prepare(config: RunConfig, strategy: tf.distribute.Strategy, folder: OutFolder) -> Setup:
    if _is_on_jax():
        entry.check_install()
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
    timings = stored_timings(folder.checkpoints if folder.resumes else None)
    if validation is not None:
        return prepare(model, train, validation, settings, timings)
    is_bounded = config.steps_per_epoch is not None and hasattr(train, "take")
    evaluated = train.take(config.steps_per_epoch) if is_bounded else train
    setup = prepare(model, train, evaluated, settings, timings, is_held_out=False)
    return setup if setup.imitates else dataclasses.replace(setup, evaluated_on="training")


def _metrics(model: Model, result: Result, cost: str) -> dict[str, Any]:
    def side(model: Model, amount: float, logs: Mapping[str, float]) -> dict[str, Any]:
        flops = {"flops": round(amount)} if cost == "flops" else {}
        return {"cost": amount, **flops, "params": model.count_params(), "metrics": dict(logs)}

    return {
        "format": "morphtools.metrics",
        "version": METRICS_VERSION,
        "cost": cost,
        "unit": COSTS[cost].unit,
        "budget": result.budget,
        "evaluated_on": result.evaluated_on,
        "before": side(model, result.cost_before, result.metrics_before),
        "after": side(result.model, result.cost_after, result.metrics_after),
        **({"timing": result.timing._asdict()} if result.timing else {}),
        "output_shift": result.output_shift,
        "frozen": [dataclasses.asdict(each) for each in result.frozen],
        "history": list(map(dict, result.history)),
    }
