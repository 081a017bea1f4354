"""FedAvg as most papers' code has it: one client after another, with PyTorch's defaults."""

import torch
from torch import Tensor, nn

from experiments.benchmark.pytorch_networks import (
    Shard,
    as_inputs,
    build,
    choose_device,
    shards,
    trained,
)
from experiments.benchmark.pytorch_rounds import serve_rounds
from experiments.benchmark.work import LEARNING_RATE, MOMENTUM, Job, Serve, Split, Work


def _train(network: nn.Module, clients: list[Shard], work: Work) -> Tensor:
    """Train `network` in place on clients with NCHW images; return the mean training loss."""
    frozen = {name for name, value in network.named_parameters() if not value.requires_grad}
    moving = {name: value for name, value in network.state_dict().items() if name not in frozen}
    start = {name: value.clone() for name, value in moving.items()}
    average = {name: torch.zeros_like(value, dtype=torch.float32) for name, value in start.items()}
    examples = sum(len(y) for _, y in clients)
    total = 0.0
    for x, y in clients:
        network.load_state_dict(start, strict=False)
        optimizer = torch.optim.SGD(trained(network), LEARNING_RATE, MOMENTUM)
        for _ in range(work.epochs):
            for rows in torch.randperm(len(y), device=y.device).split(work.batch_size):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(network(x[rows]), y[rows])
                loss.backward()
                optimizer.step()
                total += loss.detach() * len(rows)
        for name, value in moving.items():
            average[name].add_(value, alpha=len(y) / examples)
    network.load_state_dict(average, strict=False)
    return total / (examples * work.epochs)


def play_round(network: nn.Module, clients: list[Shard], work: Work) -> float:
    return float(_train(network, clients, work))


def main(job: Job, serve: Serve) -> None:
    torch.manual_seed(0)
    split, device = Split.read(job.split_file), choose_device(job.work.dtype)
    network = build(job.work.model, split.x.shape[1:]).to(device)
    clients = [
        (as_inputs(x).clone(memory_format=torch.contiguous_format), y)
        for x, y in shards(split, 0, device)
    ]
    serve_rounds(serve, lambda: _train(network, clients, job.work), job.work, device)
