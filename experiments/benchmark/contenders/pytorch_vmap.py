"""FedAvg with `torch.func.vmap` over clients of equal size: PyTorch's nearest to this project."""

import torch
from torch import Tensor, func, nn

from experiments.benchmark.pytorch_networks import build, choose_device, shards
from experiments.benchmark.pytorch_rounds import serve_rounds
from experiments.benchmark.work import LEARNING_RATE, MOMENTUM, Job, Serve, Split, Work

Tensors = dict[str, Tensor]


def _train(network: nn.Module, x: Tensor, y: Tensor, work: Work) -> Tensor:
    """Train `network` in place on `(clients, examples, ...)`; return the mean training loss."""

    def loss(weights: Tensors, statistics: Tensors, x: Tensor, y: Tensor) -> Tensor:
        outputs = func.functional_call(network, (weights, statistics), x)
        return nn.functional.cross_entropy(outputs, y)

    (clients, examples), total = y.shape, 0.0
    weights, statistics = (
        {name: value.detach().expand(clients, *value.shape).clone() for name, value in named}
        for named in (network.named_parameters(), network.named_buffers())
    )
    optimizer = torch.optim.SGD(weights.values(), LEARNING_RATE, MOMENTUM, foreach=True)
    own, step = torch.arange(clients, device=y.device)[:, None], func.grad_and_value(loss)
    for _ in range(work.epochs):
        order = torch.rand(clients, examples, device=y.device).argsort(1)
        for rows in order.split(work.batch_size, 1):
            gradients, losses = func.vmap(step)(weights, statistics, x[own, rows], y[own, rows])
            for name, weight in weights.items():
                weight.grad = gradients[name]
            optimizer.step()
            total += losses.sum() * rows.shape[1]
    models = weights | statistics
    network.load_state_dict({name: value.sum(0) / clients for name, value in models.items()})
    return total / (y.numel() * work.epochs)


def play_round(network: nn.Module, x: Tensor, y: Tensor, work: Work) -> float:
    return float(_train(network, x, y, work))


def main(job: Job, serve: Serve) -> None:
    torch.manual_seed(0)
    split, device = Split.read(job.split_file), choose_device(job.work.dtype)
    network = build(job.work.model, split.x.shape[1:]).to(device)
    x, y = map(torch.stack, zip(*shards(split, 0, device), strict=True))
    x = x.permute(0, 1, 4, 2, 3).contiguous()
    serve_rounds(serve, lambda: _train(network, x, y, job.work), job.work, device)
