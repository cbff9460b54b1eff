"""Runs `shrink` and `demo`, and writes their files."""

import dataclasses
import math
import pathlib
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from morphtools import _files
from morphtools import demo as demo_parts
from morphtools.cli.config import RunConfig
from morphtools.cli.data_source import load_data
from morphtools.cli.model_source import load_model
from morphtools.costs.kinds import COSTS
from morphtools.errors import MorphtoolsError
from morphtools.graph.saving import save
from morphtools.options import Options
from morphtools.pruning.result import Result
from morphtools.report import tables
from morphtools.training import shrink as training

METRICS_VERSION = 1
# configs/digits.yaml says the same, and a test holds the two together.
DEMO_SETTINGS = {"data": "morphtools.demo:digits", "budget": 0.25, "epochs": 30}

_MODEL, _STRUCTURE, _METRICS = _OUTPUTS = ("model.keras", "structure.json", "metrics.json")
_SEED = "seed.keras"


def demo(out: pathlib.Path, overwrite: bool) -> None:
    """Trains the demo's seed model, saves it, and shrinks that file as `shrink` would."""
    _claim(out, (_SEED, *_OUTPUTS), overwrite)
    print("Training a small ResNet on handwritten digits.", file=sys.stderr)
    keras.utils.set_random_seed(RunConfig.model_fields["seed"].default)
    save(demo_parts.trained_resnet(), out / _SEED)
    print(f"Shrinking it to {DEMO_SETTINGS['budget']:.0%} of its FLOPs.", file=sys.stderr)
    config = RunConfig.model_validate({**DEMO_SETTINGS, "model": out / _SEED, "out": out})
    shrink(config, overwrite)


def shrink(config: RunConfig, overwrite: bool) -> None:
    """Carries out a run config, writes its three files, and prints what changed."""
    if isinstance(config.model, pathlib.Path) and (
        config.model.resolve() == (config.out / _MODEL).resolve()
    ):
        raise MorphtoolsError(
            f"The result would replace the model {config.model} itself. Choose another `out`."
        )
    _claim(config.out, _OUTPUTS, overwrite)
    keras.utils.set_random_seed(config.seed)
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
        **config.model_dump(
            include={f.name for f in dataclasses.fields(Options)}, exclude_none=True
        ),
    )

    metrics = _metrics(
        model, result, config.cost, "training" if validation is None else "validation"
    )
    # The metrics file marks a finished run, so an old one goes first and the new one comes last.
    (config.out / _METRICS).unlink(missing_ok=True)
    save(result.model, config.out / _MODEL)
    result.structure.save(config.out / _STRUCTURE)
    _files.write_json(config.out / _METRICS, metrics)

    tables.print_run(metrics, result.structure)
    for frozen in result.frozen:
        print(f"Kept whole: {frozen}.")
    print(f"Wrote {', '.join(_OUTPUTS)} to {config.out}.")


def _evaluation_data(train: Any, config: RunConfig) -> Any:
    is_bounded = config.steps_per_epoch is not None and hasattr(train, "take")
    return train.take(config.steps_per_epoch) if is_bounded else train


def _claim(out: pathlib.Path, names: Sequence[str], overwrite: bool) -> None:
    """Makes sure, before any training, that the run will be able and allowed to write."""
    existing = [name for name in names if (out / name).exists()]
    if existing and not overwrite:
        raise MorphtoolsError(
            f"{out} already holds {', '.join(existing)}. Choose another folder with --out, or "
            "pass --overwrite."
        )
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise MorphtoolsError(f"Cannot write to the folder {out}: {error.strerror}.") from error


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
