"""The files of the pretrained models, and the data that they are measured on."""

import pathlib

import huggingface_hub
import numpy as np
from PIL import Image

RESNET = "timm/resnet18.a1_in1k"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE_TOKENS, WINDOW = 64, 128
CALIBRATION_SENTENCES, VALIDATION_SENTENCES = 512, 872


def download(name: str) -> str:
    """Returns the folder of a model's files."""
    patterns = ["*.json", "*.txt", "model.safetensors"]
    return huggingface_hub.snapshot_download(name, allow_patterns=patterns)


def photos(folder: pathlib.Path) -> tuple[np.ndarray, np.ndarray]:
    """Returns one photo for each ImageNet class, in order, and the classes."""
    paths = sorted((folder / "imagenet").glob("*.jpg"))
    images = np.stack([np.asarray(Image.open(path).convert("RGB")) for path in paths])
    return images, np.array([int(path.stem) for path in paths])


def sentences(folder: pathlib.Path, split: str) -> tuple[list[str], np.ndarray]:
    """Returns the sentences of a split of SST-2 and their labels, in a fixed random order."""
    lines = (folder / "sst2" / f"{split}.tsv").read_text("utf-8").splitlines()
    rows = [lines[i].rsplit("\t", 1) for i in np.random.default_rng(0).permutation(len(lines))]
    return [text for text, _ in rows], np.array([int(label) for _, label in rows])
