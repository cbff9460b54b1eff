"""Torch-Pruning (Fang et al., DepGraph, arXiv 2301.12900) on a PyTorch copy of the trained seed."""

import copy
from collections.abc import Callable

import keras
import numpy as np
import torch
import torch_pruning as tp
from torch import nn
from torch.nn import functional

from benchmarks.accuracy import setting
from configs import fashion_mnist

_PRUNERS = {
    "bn_scale": (tp.pruner.BNScalePruner, tp.importance.BNScaleImportance, 1e-4),
    "group_norm": (tp.pruner.GroupNormPruner, tp.importance.GroupMagnitudeImportance, 5e-4),
}
_PRUNING_STEPS = 400
_EXAMPLE = torch.zeros(1, 1, 28, 28)


def run(
    net: str,
    budget: float,
    seed: int,
    pruner: str,
    distill: bool,
    sparse_epochs: int = 1,
    learning_rate: float = 0.01,
) -> setting.Outcome:
    """Trains with the pruner's regularizer, prunes in small steps to the budget, and fine-tunes."""
    torch.manual_seed(seed)
    seed_model = setting.seed_model(net, seed)
    model = _ResNet(seed_model).eval()
    images = setting.data()[1][0][:64]
    np.testing.assert_allclose(model.predict(images), seed_model(images), atol=1e-3)
    assert _flops(model) == setting.flops(seed_model)
    teacher = copy.deepcopy(model) if distill else None

    kind, importance, strength = _PRUNERS[pruner]
    cutter = kind(
        model,
        _EXAMPLE,
        importance(),
        reg=strength,
        global_pruning=True,
        iterative_steps=_PRUNING_STEPS,
        pruning_ratio=1.0,
        max_pruning_ratio=0.9,
        ignored_layers=[model.logits],
    )
    if sparse_epochs:
        cutter.update_regularizer()
        _train(model, teacher, sparse_epochs, learning_rate, cutter.regularize)
    for _ in range(_PRUNING_STEPS):
        if _flops(model.eval()) <= budget * setting.flops(seed_model):
            break
        cutter.step()
    _train(model, teacher, setting.EPOCHS_AFTER_SEED - sparse_epochs, learning_rate)
    widths = {name: conv.out_channels for name, conv in model.convs.items()}
    return setting.Outcome(model.eval().predict, _flops(model), {"widths": widths})


class _ResNet(nn.Module):
    """The Keras net, with its weights."""

    def __init__(self, source: keras.Model) -> None:
        super().__init__()
        self.convs, self.norms = nn.ModuleDict(), nn.ModuleDict()
        for layer in (each for each in source.layers if isinstance(each, keras.layers.Conv2D)):
            size, _, inputs, outputs = layer.kernel.shape
            conv = nn.Conv2d(inputs, outputs, size, layer.strides, size // 2, bias=False)
            conv.weight.data = torch.tensor(layer.kernel.numpy()).permute(3, 2, 0, 1).contiguous()
            if size > 1 and layer.strides[0] > 1 and layer.input.shape[1] % 2 == 0:
                conv.padding = (0, 0)  # TensorFlow pads only at the end here.
            norm = nn.BatchNorm2d(outputs, eps=1e-3)
            values = map(torch.tensor, source.get_layer(f"{layer.name}_norm").get_weights())
            norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var = values
            self.convs[layer.name], self.norms[layer.name] = conv, norm
        kernel, bias = map(torch.tensor, source.get_layer("logits").get_weights())
        self.logits = nn.Linear(*kernel.shape)
        self.logits.weight.data, self.logits.bias.data = kernel.T.contiguous(), bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self._conv("stem", x).relu()
        for block in (1, 2, 3):
            y = self._conv(f"b{block}", self._conv(f"a{block}", x).relu())
            x = (y + (x if block == 1 else self._conv(f"shortcut{block}", x))).relu()
        return self.logits(functional.adaptive_avg_pool2d(x, 1).flatten(1))

    @torch.no_grad()
    def predict(self, images: np.ndarray) -> np.ndarray:
        return self(torch.tensor(images).permute(0, 3, 1, 2)).numpy()

    def _conv(self, name: str, x: torch.Tensor) -> torch.Tensor:
        conv = self.convs[name]
        if conv.kernel_size[0] > 1 and conv.padding == (0, 0):
            x = functional.pad(x, (0, 1, 0, 1))
        return self.norms[name](conv(x))


def _flops(model: _ResNet) -> int:
    macs = [model.logits.weight.numel()]
    hooks = [
        conv.register_forward_hook(
            lambda conv, _, out: macs.append(conv.weight.numel() * out[0, 0].numel())
        )
        for conv in model.convs.values()
    ]
    with torch.no_grad():
        model(_EXAMPLE)
    for hook in hooks:
        hook.remove()
    return 2 * sum(macs)


def _train(
    model: _ResNet,
    teacher: _ResNet | None,
    epochs: int,
    learning_rate: float,
    regularize: Callable[[nn.Module], None] | None = None,
) -> None:
    images, labels = setting.data()[0]
    x, y = torch.tensor(images).permute(0, 3, 1, 2), torch.tensor(labels).long()
    size = fashion_mnist.BATCH_SIZE
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, eps=1e-7)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * -(-len(x) // size))
    if teacher is not None:
        taught = torch.tensor(np.concatenate([teacher.predict(p) for p in np.split(images, 100)]))
    model.train()
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(size):
            logits = model(x[rows])
            loss = functional.cross_entropy(logits, y[rows])
            if teacher is not None:  # At a temperature of 2, for half of the loss.
                softened = functional.cross_entropy(logits / 2, (taught[rows] / 2).softmax(1))
                loss = (loss + 4 * softened) / 2
            optimizer.zero_grad()
            loss.backward()
            if regularize is not None:
                regularize(model)
            optimizer.step()
            schedule.step()
