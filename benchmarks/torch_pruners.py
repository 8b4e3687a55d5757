"""Torch-Pruning on the weights of a Keras convolutional network."""

import copy
from typing import Any

import keras
import numpy as np
import torch
import torch_pruning
from torch import nn

_ROWS_AT_ONCE, _TAYLOR_ROWS = 128, 1024


class SameNetwork(nn.Module):
    """A Functional model's layers as PyTorch's, with its weights. It gives logits."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__()
        made = {id(layer.output): at for at, layer in enumerate(model.layers)}
        self.sources = [[made[id(each)] for each in keras.tree.flatten(layer.input)] for layer in model.layers[1:]]
        self.parts = nn.ModuleList(map(_module, model.layers[1:]))
        self.eval()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        tensors = [images]
        for part, (first, *added) in zip(self.parts, self.sources, strict=True):
            tensors.append(part(sum((tensors[at] for at in added), tensors[first])))
        return tensors[-1]

    def logits(self, images: Any) -> Any:
        with torch.no_grad():
            return torch.cat([self(part) for part in _tensor(images).split(_ROWS_AT_ONCE)]).numpy()


def pruned(network: SameNetwork, data: tuple[Any, Any], importance: str, is_global: bool, share: float) -> SameNetwork:
    """With the lowest pruning ratio that leaves at most that share of the multiplications, by the library's count."""
    images, labels = _tensor(data[0][:_TAYLOR_ROWS]), torch.from_numpy(data[1][:_TAYLOR_ROWS].astype("int64"))
    network.zero_grad()
    if importance == "Taylor":
        for x, y in zip(images.split(_ROWS_AT_ONCE), labels.split(_ROWS_AT_ONCE), strict=True):
            nn.functional.cross_entropy(network(x), y).backward()

    def count(each: nn.Module) -> float:
        return torch_pruning.utils.count_ops_and_params(each, images[:1])[0]

    def at(ratio: float) -> SameNetwork:
        other = copy.deepcopy(network)
        for own, original in zip(other.parameters(), network.parameters(), strict=True):
            own.grad = None if original.grad is None else original.grad.clone()
        scores = getattr(torch_pruning.importance, f"Group{importance}Importance")()
        settings = {"pruning_ratio": ratio, "global_pruning": is_global, "ignored_layers": [other.parts[-1]]}
        torch_pruning.pruner.BasePruner(other, images[:1], scores, **settings).step()
        return other

    budget, low, high = share * count(network), 0.0, 0.9
    for _ in range(9):
        middle = (low + high) / 2
        low, high = (low, middle) if count(at(middle)) <= budget else (middle, high)
    return at(high)


def _tensor(images: Any) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(images.transpose(0, 3, 1, 2)))


def _module(layer: keras.Layer) -> nn.Module:
    weights = layer.get_weights()
    match type(layer).__name__:
        case "Conv2D":
            module = nn.Conv2d(*weights[0].shape[2:], layer.kernel_size, layer.strides, bias=layer.use_bias)
            return nn.Sequential(_padding(layer), _loaded(module, weights[0].transpose(3, 2, 0, 1), *weights[1:]))
        case "BatchNormalization":
            return _loaded(nn.BatchNorm2d(len(weights[0]), layer.epsilon), *weights)
        case "Dense":
            return _loaded(nn.Linear(*weights[0].shape), weights[0].T, weights[1])
        case "ReLU" | "Activation":
            return nn.ReLU()
        case "MaxPooling2D":
            return nn.MaxPool2d(layer.pool_size, layer.strides)
        case "ZeroPadding2D":
            return nn.ZeroPad2d((*layer.padding[1], *layer.padding[0]))
        case "GlobalAveragePooling2D":
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case "Add":
            return nn.Identity()
    raise ValueError(f"There is no PyTorch module for {layer}.")


def _padding(layer: keras.Layer) -> nn.Module:
    """Keras puts an odd pixel at the end."""
    total = max((layer.output.shape[1] - 1) * layer.strides[0] + layer.kernel_size[0] - layer.input.shape[1], 0)
    return nn.ZeroPad2d((total // 2, total - total // 2) * 2) if total else nn.Identity()


def _loaded(module: nn.Module, *arrays: Any) -> nn.Module:
    for tensor, array in zip(module.state_dict().values(), arrays, strict=False):
        tensor.copy_(torch.from_numpy(np.ascontiguousarray(array)))
    return module
