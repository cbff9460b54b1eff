"""Torch-Pruning on the same weights and examples, with their labels and new statistics.

Each combination of a criterion, a global or uniform ratio, and the ResNet's inner or all widths is
tried at the middle budget on tuning data. The best one is then run at every budget.
"""

import argparse
import copy
import itertools
import pathlib
from typing import Any

import timm
import torch
import torch_pruning as tp
import transformers
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import pretrained_data as data
from benchmarks.one_shot import BUDGETS, rows, store

CRITERIA = {
    "magnitude": tp.importance.GroupMagnitudeImportance,
    "lamp": tp.importance.LAMPImportance,
    "taylor": tp.importance.GroupTaylorImportance,
    "batch_norm": tp.importance.BNScaleImportance,
}
_BATCH, _TUNING_PHOTOS, _BISECTIONS = 25, 125, 7

Batches = list[tuple[Any, torch.Tensor]]


class ResNet:
    """The model, its data as batches, and how Torch-Pruning is to cut it."""

    name, tuned_at = "resnet18", 0.7
    choices = tuple(itertools.product(CRITERIA, (True, False), (True, False)))

    def __init__(self, folder: pathlib.Path) -> None:
        self.model = timm.create_model("resnet18").eval()
        self.model.load_state_dict(load_file(f"{data.download(data.RESNET)}/model.safetensors"))
        mean, std = map(torch.tensor, (self.model.default_cfg[key] for key in ("mean", "std")))
        images, labels = map(torch.tensor, data.photos(folder))
        images = ((images / 255 - mean) / std).permute(0, 3, 1, 2)
        # Neighbouring classes are alike, which would skew the statistics of a batch.
        order = 2 * torch.randperm(len(labels) // 2, generator=torch.manual_seed(0))
        self.calibration, self.test = (
            [(images[rows], labels[rows]) for rows in each.split(_BATCH)]
            for each in (order, order + 1)
        )
        self.tuning, self.example = self.calibration[: _TUNING_PHOTOS // _BATCH], images[:1]

    def logits(self, model: Any, x: Any) -> torch.Tensor:
        return model(x)

    def arguments(self, model: Any, ratio: float, inner_only: bool) -> dict[str, Any]:
        trunk = [m for n, m in model.named_modules() if n == "conv1" or n.endswith("conv2")]
        return {"ignored_layers": [model.fc, *(trunk if inner_only else ())]}


class DistilBert:
    """As `ResNet`. Whole heads and feed-forward units go."""

    name, tuned_at = "distilbert", 0.3
    choices = tuple(itertools.product(("magnitude", "lamp", "taylor"), (True, False), [True]))

    def __init__(self, folder: pathlib.Path) -> None:
        files = data.download(data.DISTILBERT)
        kind = transformers.AutoModelForSequenceClassification
        self.model = kind.from_pretrained(files, attn_implementation="eager").eval()
        tokenizer, length = transformers.AutoTokenizer.from_pretrained(files), data.SENTENCE_TOKENS

        def encoded(texts: list[str], padding: str = "longest") -> dict[str, torch.Tensor]:
            found = tokenizer(
                texts, padding=padding, truncation=True, max_length=length, return_tensors="pt"
            )
            return {key: found[key] for key in ("input_ids", "attention_mask")}

        def batches(x: list[str], y: Any) -> Batches:
            order = sorted(range(len(x)), key=lambda index: len(x[index]))
            parts = (order[start : start + _BATCH] for start in range(0, len(x), _BATCH))
            return [(encoded([x[i] for i in part]), torch.tensor(y[part])) for part in parts]

        x, y = data.sentences(folder, "train")
        first, last = data.CALIBRATION_SENTENCES, -data.VALIDATION_SENTENCES
        self.calibration, self.tuning = batches(x[:first], y[:first]), batches(x[last:], y[last:])
        self.test = batches(*data.sentences(folder, "dev"))
        self.example = encoded(x[:1], "max_length")

    def logits(self, model: Any, x: Any) -> torch.Tensor:
        return model(**x).logits

    def arguments(self, model: Any, ratio: float, inner_only: bool) -> dict[str, Any]:
        blocks = model.distilbert.transformer.layer
        attentions = [block.attention for block in blocks]
        trunk = [*(each.out_lin for each in attentions), *(block.ffn.lin2 for block in blocks)]
        return {
            "ignored_layers": [model.classifier, model.distilbert.embeddings, *trunk],
            "num_heads": {m: a.n_heads for a in attentions for m in (a.q_lin, a.k_lin, a.v_lin)},
            "prune_head_dims": False,
            "prune_num_heads": True,
            "head_pruning_ratio": ratio,
        }


def flops(task: Any, model: Any) -> int:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        task.logits(model, task.example)
    return counter.get_total_flops()


def cut(task: Any, ratio: float, criterion: str, is_global: bool, inner_only: bool) -> Any:
    model = copy.deepcopy(task.model)
    for new, old in zip(model.parameters(), task.model.parameters(), strict=True):
        new.grad = old.grad
    tp.pruner.BasePruner(
        model,
        task.example,
        CRITERIA[criterion](),
        global_pruning=is_global,
        pruning_ratio=ratio,
        max_pruning_ratio=0.98,
        forward_fn=task.logits,
        **task.arguments(model, ratio, inner_only),
    ).step()
    return model


def pruned(task: Any, budget: float, choice: Any, statistics: Batches) -> tuple[Any, float]:
    """Returns the largest model within a budget, and its share of the FLOPs."""
    full, low, high, best = flops(task, task.model), 0.0, 0.95, (None, 1.0)
    for _ in range(_BISECTIONS):
        ratio = (low + high) / 2
        try:
            share = flops(task, model := cut(task, ratio, *choice)) / full
        except (RuntimeError, ValueError):  # A layer was left with no channel.
            high = ratio
            continue
        low, high, best = (low, ratio, (model, share)) if share <= budget else (ratio, high, best)
    if best[0] is not None:
        torch.optim.swa_utils.update_bn([x for x, _ in statistics], best[0])
    return best


@torch.no_grad()
def accuracy(task: Any, model: Any, batches: Batches) -> float:
    if model is None:
        return 0.0
    right = torch.cat([task.logits(model.eval(), x).argmax(-1) == y for x, y in batches])
    return 100 * right.float().mean().item()


def measure(task: Any) -> None:
    for x, y in task.calibration:
        torch.nn.functional.cross_entropy(task.logits(task.model, x), y).backward()
    for choice in map(list, task.choices):
        if not rows(way="rival_tuning", model=task.name, choice=choice):
            model, _ = pruned(task, task.tuned_at, choice, task.calibration[-len(task.tuning) :])
            value = accuracy(task, model, task.tuning)
            store(way="rival_tuning", model=task.name, choice=choice, value=value)
    choice = max(rows(way="rival_tuning", model=task.name), key=lambda row: row["value"])["choice"]
    for budget in _missing(task.name):
        model, share = pruned(task, budget, choice, task.calibration)
        found = {"share": share, "value": accuracy(task, model, task.test), "choice": choice}
        store(way="Torch-Pruning", model=task.name, budget=budget, **found)


def _missing(name: str) -> list[float]:
    """Returns the budgets of FLOPs that have no result yet."""
    shares = (each for each in BUDGETS[name] if isinstance(each, float))
    return [each for each in shares if not rows(way="Torch-Pruning", model=name, budget=each)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path, help="the folder of the data sets")
    folder = parser.parse_args().data
    for kind in (DistilBert, ResNet):
        if _missing(kind.name):
            measure(kind(folder))


if __name__ == "__main__":
    main()
