"""Tuned PyTorch: a `Trainer` in one single-thread process per core, or one process on a GPU.

The processes share out the clients and meet in shared memory after each round. In a sweep they
share out the seeds, and never wait for each other.
"""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from experiments.benchmark.pytorch_networks import build, choose_device, shards
from experiments.benchmark.pytorch_trainer import Trainer
from experiments.benchmark.work import Job, Serve, Split


def _pool(task: Callable[[int], float], count: int) -> Callable[[], float]:
    """A function that sums `task(rank)` over `count` processes, of which this is the first."""

    def obey(rank: int, pipe: Connection, drivers_end: Connection) -> None:
        drivers_end.close()  # so that `recv` fails, and this process ends, with its parent
        torch.manual_seed(rank)
        while pipe.recv():
            pipe.send(task(rank))

    context = multiprocessing.get_context("fork")
    pipes = []
    for rank in range(1, count):
        near, far = context.Pipe()
        context.Process(target=obey, args=(rank, far, near), daemon=True).start()
        far.close()
        pipes.append(near)

    def run() -> float:
        for pipe in pipes:
            pipe.send(True)
        return task(0) + sum(pipe.recv() for pipe in pipes)

    return run


def _over_clients(job: Job, split: Split, device: torch.device, count: int) -> Callable[[], float]:
    trainer = Trainer(build(job.work.model, split.x.shape[1:]).to(device), job.work)
    clients, examples = shards(split, 0, device), int(split.size.sum())
    model = trainer.flat.clone().share_memory_()
    parts = model.repeat(count, 1).share_memory_()
    train = _pool(
        lambda rank: trainer.accumulate(model, clients[rank::count], examples, parts[rank]), count
    )

    def repeat() -> float:
        for _ in range(job.work.rounds):
            loss = train()
            torch.sum(parts, 0, out=model)
        return loss

    return repeat


def _over_seeds(job: Job, split: Split, device: torch.device, count: int) -> Callable[[], float]:
    runs = []
    for seed in range(job.work.seeds):
        torch.manual_seed(seed)
        trainer = Trainer(build(job.work.model, split.x.shape[1:]).to(device), job.work)
        runs.append(
            (trainer.flat.clone(), shards(split, seed, device), int(split.size[seed].sum()))
        )
    average = trainer.flat.clone()

    def advance(rank: int) -> float:
        total = 0.0
        for model, clients, examples in runs[rank::count]:
            for _ in range(job.work.rounds):
                loss = trainer.accumulate(model, clients, examples, average)
                model.copy_(average)
            total += loss
        return total / len(runs)

    return _pool(advance, count)


def main(job: Job, serve: Serve) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # as XLA does
    torch.manual_seed(0)
    device = choose_device(job.work.dtype)
    count = job.cores if device.type == "cpu" else 1
    share_out = _over_clients if job.work.seeds == 1 else _over_seeds
    repeat = share_out(job, Split.read(job.split_file), device, count)
    serve(repeat, version=f"PyTorch {torch.__version__}", device=f"{count} × {device.type}")
