"""Runs `shrink` and `demo`, and writes their files."""

import dataclasses
import math
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from morphtools import _files, cloud
from morphtools import demo as demo_parts
from morphtools._files import Location, join
from morphtools.cli.config import Function, RunConfig
from morphtools.cli.data_source import load_data
from morphtools.cli.model_source import load_model
from morphtools.costs.kinds import COSTS
from morphtools.errors import MorphtoolsError
from morphtools.graph.saving import save
from morphtools.options import Options
from morphtools.pruning.result import Result
from morphtools.report import tables
from morphtools.training import shrink as training
from morphtools.training.workers import Workers

METRICS_VERSION = 1
# configs/digits.yaml says the same, and a test holds the two together.
DEMO_SETTINGS = {"data": "morphtools.demo:digits", "budget": 0.25, "epochs": 30}

_MODEL, _STRUCTURE, _METRICS = _OUTPUTS = ("model.keras", "structure.json", "metrics.json")
_SEED, _CHECKPOINTS = "seed.keras", "checkpoints"


def demo(out: Location, overwrite: bool) -> None:
    """Trains the demo's seed model, saves it, and shrinks that file as `shrink` would."""
    if not _claim(out, (_SEED, *_OUTPUTS), overwrite):
        print("Training a small ResNet on handwritten digits.", file=sys.stderr)
        keras.utils.set_random_seed(RunConfig.model_fields["seed"].default)
        save(demo_parts.trained_resnet(), join(out, _SEED))
    print(f"Shrinking it to {DEMO_SETTINGS['budget']:.0%} of its FLOPs.", file=sys.stderr)
    config = RunConfig.model_validate({**DEMO_SETTINGS, "model": join(out, _SEED), "out": out})
    shrink(config, overwrite)


def shrink(config: RunConfig, overwrite: bool) -> None:
    """Carries out a run config, or goes on with it, writes its files, and prints what changed."""
    out, checkpoints = config.out, join(config.out, _CHECKPOINTS)
    if not isinstance(config.model, Function) and (
        _files.canonical(config.model) == _files.canonical(join(out, _MODEL))
    ):
        raise MorphtoolsError(
            f"The result would replace the model {config.model} itself. Choose another `out`."
        )
    strategy = cloud.connect(
        config.tpu, devices=config.devices, zone=config.zone, project=config.project
    )
    workers = Workers(strategy)
    _claim(out, _OUTPUTS, overwrite, workers.is_chief)
    keras.utils.set_random_seed(config.seed)
    with strategy.scope():
        model = load_model(config)
    # Again, so that the run is the same whether the model was loaded or trained just now.
    keras.utils.set_random_seed(config.seed)
    train, validation = load_data(config, model)
    result = training.shrink(
        model,
        train,
        config.budget,
        config.epochs,
        _evaluation_data(train, config) if validation is None else validation,
        cost=config.cost,
        score=config.score,
        round_to=config.round_to,
        min_width=config.min_width,
        learning_rate=config.learning_rate,
        batch_size=config.batch_size,
        steps_per_epoch=config.steps_per_epoch,
        steps_per_call=config.steps_per_call,
        checkpoint_dir=checkpoints,
        **config.model_dump(
            include={f.name for f in dataclasses.fields(Options)}, exclude_none=True
        ),
    )

    metrics = _metrics(
        model, result, config.cost, "training" if validation is None else "validation"
    )
    if not workers.is_chief:
        # Saving reads variables, which all workers must do together.
        with tempfile.TemporaryDirectory() as folder:
            save(result.model, join(folder, _MODEL))
        return
    # The metrics file marks a finished run, so an old one goes first and the new one comes last.
    _remove(join(out, _METRICS))
    save(result.model, join(out, _MODEL))
    result.structure.save(join(out, _STRUCTURE))
    _files.write_json(join(out, _METRICS), metrics)
    # First the file that names the last checkpoint, so that a part of one is never resumed.
    _remove(join(checkpoints, "checkpoint"))
    tf.io.gfile.rmtree(checkpoints)
    _files.remove_drafts(out, _OUTPUTS)

    tables.print_run(metrics, result.structure)
    for frozen in result.frozen:
        print(f"Kept whole: {frozen}.")
    print(f"Wrote {', '.join(_OUTPUTS)} to {out}.")


def _remove(path: Location) -> None:
    if tf.io.gfile.exists(path):
        tf.io.gfile.remove(path)


def _evaluation_data(train: Any, config: RunConfig) -> Any:
    is_bounded = config.steps_per_epoch is not None and hasattr(train, "take")
    return train.take(config.steps_per_epoch) if is_bounded else train


def _claim(out: Location, names: Sequence[str], overwrite: bool, writes: bool = True) -> bool:
    """Makes sure that the run will be able and allowed to write, and returns whether it resumes."""
    resumes = tf.io.gfile.exists(join(join(out, _CHECKPOINTS), "checkpoint"))
    existing = [name for name in names if tf.io.gfile.exists(join(out, name))]
    if existing and not overwrite and not resumes:
        raise MorphtoolsError(
            f"{out} already holds {', '.join(existing)}. Choose another folder with --out, or "
            "pass --overwrite."
        )
    if writes:
        _files.check_writable(out)
    return resumes


def _metrics(model: keras.Model, result: Result, cost: str, evaluated_on: str) -> dict[str, Any]:
    def finite(logs: Mapping[str, float]) -> dict[str, float | None]:
        return {name: value if math.isfinite(value) else None for name, value in logs.items()}

    def side(model: keras.Model, amount: float, logs: Mapping[str, float]) -> dict[str, Any]:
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
