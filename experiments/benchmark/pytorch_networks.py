"""The built-in networks in PyTorch, and their inputs."""

import math

import torch
from torch import Tensor, nn

from experiments.benchmark import encoder
from experiments.benchmark.work import CLASSES, Split

Shard = tuple[Tensor, Tensor]


class _Flatten(nn.Module):
    """Flatten in Flax's order, which for channels-last tensors copies nothing."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def _unit(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            *_unit(inputs, outputs, 3, stride), nn.ReLU(inplace=True), *_unit(outputs, outputs, 3)
        )
        self.shortcut = nn.Sequential(*_unit(inputs, outputs, 1, stride) if stride > 1 else ())

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def build(model: str, shape: tuple[int, ...]) -> nn.Module:
    """A network for token ids, or for images of `(height, width, channels)` as NCHW."""
    if model == encoder.NAME:
        from experiments.benchmark.peft_network import AdaptedEncoder  # needs the peft extra

        return AdaptedEncoder()
    height, width, channels = shape
    relu = nn.ReLU(inplace=True)
    if model == "mlp":
        return nn.Sequential(
            nn.Flatten(),
            *(nn.Linear(math.prod(shape), 128), nn.BatchNorm1d(128), relu),
            *(nn.Linear(128, 128), nn.BatchNorm1d(128), relu),
            nn.Linear(128, CLASSES),
        )
    if model in ("cnn", "stock-cnn"):
        return nn.Sequential(
            *(nn.Conv2d(channels, 16, 5, padding=2), nn.BatchNorm2d(16), nn.MaxPool2d(2), relu),
            *(nn.Conv2d(16, 32, 5, padding=2), nn.BatchNorm2d(32), nn.MaxPool2d(2), relu),
            *(_Flatten(), nn.Linear((height // 4) * (width // 4) * 32, 60), relu),
            nn.Linear(60, CLASSES),
        )
    if model == "resnet18":
        widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
        return nn.Sequential(
            *_unit(channels, 64, 3),
            relu,
            *map(_Block, widths, widths[1:]),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASSES)),
        )
    raise ValueError(f"There is no PyTorch copy of {model}.")


def as_inputs(x: Tensor) -> Tensor:
    """A view of NHWC images as NCHW. Token ids stay as they are."""
    return x.permute(0, 3, 1, 2) if x.ndim == 4 else x


def trained(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def choose_device(dtype: str) -> torch.device:
    """A GPU if there is one, held to true float32 unless `dtype` is tf32."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = dtype == "tf32"
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda")


def shards(split: Split, seed: int, device: torch.device) -> list[Shard]:
    """Each client's NHWC images and labels."""
    clients = (split.client(seed, client) for client in range(split.size.shape[1]))
    return [(torch.tensor(x).to(device), torch.tensor(y).long().to(device)) for x, y in clients]
