"""The network, and how it is trained and scored. Nothing here knows of FedFusion."""

import numpy as np
import torch
from torch import nn

EPOCHS = 5
BATCH_SIZE = 16
LEARNING_RATE = 0.05


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))


def read_examples(path: str) -> tuple[torch.Tensor, torch.Tensor]:
    with np.load(path) as arrays:
        return torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"])


def train(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> None:
    """Plain SGD. Flower starts a process for each message, and `torch.optim` is slow to import."""
    model.train()
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x)).tensor_split(max(len(x) // BATCH_SIZE, 1)):
            model.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= LEARNING_RATE * parameter.grad  # type: ignore[operator]


@torch.no_grad()
def accuracy(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> float:
    return (model.eval()(x).argmax(1) == y).float().mean().item()
