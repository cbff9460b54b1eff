"""Four pretrained models from Hugging Face, with their data. Needs the `hub` extra.

docs/benchmarks.md says what the data folder holds. Each task's `calibration` and `validation`
come from the part of the data that is for tuning, and `test` from the part that is not.
"""

import dataclasses
import math
import pathlib
from collections.abc import Callable
from typing import Any

import keras
import keras_hub
import numpy as np
import tokenizers
from safetensors.numpy import load_file

from benchmarks.pretrained_data import (
    CALIBRATION_SENTENCES,
    DISTILBERT,
    DISTILGPT2,
    RESNET,
    SENTENCE_TOKENS,
    SMOLLM2,
    VALIDATION_SENTENCES,
    WINDOW,
    download,
    photos,
    sentences,
)

_TEST_WINDOWS = 64


@dataclasses.dataclass(frozen=True)
class Task:
    """A model, unlabelled examples for it, and labelled pairs of (x, y).

    Attributes:
        measure: Returns a model's `metric` on a pair.
    """

    model: Any
    calibration: Any
    train: tuple[Any, Any]
    validation: tuple[Any, Any]
    test: tuple[Any, Any]
    metric: str
    measure: Callable[[Any, tuple[Any, Any]], float]


def resnet18(folder: pathlib.Path) -> Task:
    """Even classes calibrate and tune, and odd ones test."""
    model = keras_hub.models.ImageClassifier.from_preset(download(RESNET))
    x, y = photos(folder)
    even = x[::2], y[::2]
    return Task(model, even[0], even, even, (x[1::2], y[1::2]), "accuracy", accuracy)


def distilbert(folder: pathlib.Path) -> Task:
    """512 training sentences calibrate, the last 872 validate, and the dev split tests."""
    files = download(DISTILBERT)
    model = keras_hub.models.TextClassifier.from_preset(files, num_classes=2)
    model.preprocessor.sequence_length = SENTENCE_TOKENS
    # KerasHub loads only the backbone.
    stored = load_file(f"{files}/model.safetensors")
    for layer, name in ((model.pooled_dense, "pre_classifier"), (model.output_dense, "classifier")):
        layer.set_weights([stored[f"{name}.weight"].T, stored[f"{name}.bias"]])
    x, y = sentences(folder, "train")
    end, test = len(x) - VALIDATION_SENTENCES, sentences(folder, "dev")
    train, validation = (x[:end], y[:end]), (x[end:], y[end:])
    return Task(model, x[:CALIBRATION_SENTENCES], train, validation, test, "accuracy", accuracy)


def distilgpt2(folder: pathlib.Path) -> Task:
    """GPT-2 with six blocks."""
    model = keras_hub.models.CausalLM.from_preset(download(DISTILGPT2))
    tokenizer, model.preprocessor = model.preprocessor.tokenizer, None
    return _on_wikitext(folder, model, tokenizer)


def smollm2(folder: pathlib.Path) -> Task:
    """A Llama with 30 blocks, whose vocabulary lacks tokens that KerasHub's tokenizer wants."""
    files = download(SMOLLM2)
    backbone = keras_hub.models.Backbone.from_preset(files, dtype="float32")
    tokenizer = tokenizers.Tokenizer.from_file(f"{files}/tokenizer.json")
    model = keras_hub.models.Llama3CausalLM(backbone)
    return _on_wikitext(folder, model, lambda lines: [e.ids for e in tokenizer.encode_batch(lines)])


def _on_wikitext(folder: pathlib.Path, model: Any, tokenizer: Callable[[list[str]], Any]) -> Task:
    """Windows of WikiText-2, spread evenly over its validation and test articles."""

    def windows(split: str, count: int) -> np.ndarray:
        lines = (folder / "wikitext2" / f"{split}.txt").read_text("utf-8").splitlines(True)
        ids = np.concatenate([np.asarray(each, "int32") for each in tokenizer(lines)])
        starts = np.linspace(0, len(ids) - WINDOW - 1, count).astype(int)
        return ids[starts[:, None] + np.arange(WINDOW + 1)]

    def pair(ids: np.ndarray) -> tuple[Any, Any]:
        mask = np.ones_like(ids[:, 1:])
        return {"token_ids": ids[:, :-1], "padding_mask": mask}, ids[:, 1:]

    tuning, test = windows("valid", 160), pair(windows("test", _TEST_WINDOWS))
    is_spare = np.arange(len(tuning)) % 5 == 4
    train = pair(tuning[~is_spare])
    return Task(model, train[0], train, pair(tuning[is_spare]), test, "perplexity", perplexity)


def accuracy(model: Any, pair: tuple[Any, Any]) -> float:
    """Returns the share of examples whose largest output is the label, in percent."""
    return 100 * float(np.mean(model.predict(pair[0], verbose=0).argmax(-1) == pair[1]))


def perplexity(model: Any, pair: tuple[Any, Any]) -> float:
    """Returns the exponential of the mean cross-entropy of the next token."""
    x, y = pair
    loss, losses = keras.losses.SparseCategoricalCrossentropy(from_logits=True), []
    for start in range(0, len(y), 4):
        logits = model({key: value[start : start + 4] for key, value in x.items()})
        losses.append(float(loss(y[start : start + 4], logits)))
    return math.exp(np.mean(losses))


TASKS = {
    "distilbert": distilbert,
    "distilgpt2": distilgpt2,
    "resnet18": resnet18,
    "smollm2": smollm2,
}
