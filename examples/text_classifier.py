"""Prunes a pretrained sentiment classifier from unlabelled sentences, with no training.

    pip install ".[hub]"
    python examples/text_classifier.py FOLDER

FOLDER holds train.tsv and dev.tsv, with a sentence, a tab and a label of 0 or 1 on each line, as
SST-2 (Socher et al.) does. The labels of train.tsv are not used.
"""

import argparse
import pathlib

import huggingface_hub
import keras
import keras_hub
import numpy as np
from safetensors.numpy import load_file

import morphtools as mt

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def pretrained(tokens):
    files = huggingface_hub.snapshot_download(
        MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    model = keras_hub.models.TextClassifier.from_preset(files, num_classes=2)
    model.preprocessor.sequence_length = tokens
    # KerasHub loads only the backbone of a Hugging Face model.
    stored = load_file(f"{files}/model.safetensors")
    for layer, name in ((model.pooled_dense, "pre_classifier"), (model.output_dense, "classifier")):
        layer.set_weights([stored[f"{name}.weight"].T, stored[f"{name}.bias"]])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, metrics=["accuracy"], jit_compile=False)
    return model


def read(path):
    rows = [line.rsplit("\t", 1) for line in path.read_text("utf-8-sig").splitlines() if line]
    rows = [row for row in rows if row[-1].strip() in ("0", "1")]
    return [text for text, _ in rows], np.array([int(label) for _, label in rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--budget", type=float, default=0.5, help="the share of FLOPs to keep")
    parser.add_argument("--examples", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--out", default="small_classifier.keras")
    arguments = parser.parse_args()

    model = pretrained(arguments.tokens)
    sentences, _ = read(arguments.folder / "train.tsv")
    chosen = np.random.default_rng(0).permutation(sentences)[: arguments.examples].tolist()
    labelled = read(arguments.folder / "dev.tsv")
    result = mt.prune(model, arguments.budget, data=chosen, validation_data=labelled)

    print(f"FLOPs left: {result.cost_after / result.cost_before:.1%}")
    print(f"Parameters: {model.count_params():,} -> {result.model.count_params():,}")
    before, after = result.metrics_before["accuracy"], result.metrics_after["accuracy"]
    print(f"Accuracy: {before:.1%} -> {after:.1%}")
    result.model.save(arguments.out)
    print(f"Wrote {arguments.out}. Open it with morphtools.load, and give it raw text.")


if __name__ == "__main__":
    main()
