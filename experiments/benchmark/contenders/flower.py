"""Flower's simulation engine and `FedAvg`, with the tuned `Trainer` in one Ray actor per core."""

import functools
import os
import socket
from pathlib import Path

import flwr
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from experiments.benchmark.pytorch_networks import Shard, build, choose_device, shards
from experiments.benchmark.pytorch_trainer import Trainer
from experiments.benchmark.work import Job, Serve, Split


@functools.cache
def _prepare(job: Job) -> tuple[Trainer, list[Shard]]:
    """Each process loads the data and builds the network once."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    split, device = Split.read(job.split_file), choose_device(job.work.dtype)
    trainer = Trainer(build(job.work.model, split.x.shape[1:]).to(device), job.work)
    return trainer, shards(split, 0, device)


def _train(job: Job, message: Message, context: Context) -> Message:
    trainer, clients = _prepare(job)
    shard = clients[int(context.node_config["partition-id"])]
    (start,) = message.content["arrays"].to_numpy_ndarrays()
    loss = float(trainer.train(torch.from_numpy(start), shard)) / len(shard[1])
    content = {
        "arrays": ArrayRecord([trainer.flat.cpu().numpy()]),
        "metrics": MetricRecord({"loss": loss, "num-examples": len(shard[1])}),
    }
    return Message(RecordDict(content), reply_to=message)


def _confine(home: Path) -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("Flower is run only in a network namespace that has nothing but loopback.")
    # Without a cluster file in the home folder, Ray asks cloud metadata services where it is.
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ["HOME"] = os.environ["RAY_TMPDIR"] = str(home)


def main(job: Job, serve: Serve) -> None:
    _confine(Path(job.cache))
    work, device = job.work, choose_device(job.work.dtype)
    client, server = ClientApp(), ServerApp()

    @client.train()
    def train(message: Message, context: Context) -> Message:
        return _train(job, message, context)

    @server.main()
    def lead(grid: Grid, context: Context) -> None:
        arrays = ArrayRecord([_prepare(job)[0].flat.cpu().numpy()])
        strategy = FedAvg(
            fraction_evaluate=0, min_train_nodes=work.clients, min_available_nodes=work.clients
        )

        def repeat() -> float:
            nonlocal arrays
            result = strategy.start(grid, arrays, num_rounds=work.rounds)
            arrays = result.arrays
            return float(result.train_metrics_clientapp[work.rounds]["loss"])

        repeat()  # Ray starts beside this thread, and is up only once a round has come back
        version = f"Flower {flwr.__version__}, PyTorch {torch.__version__}"
        serve(repeat, version=version, device=f"{job.cores} × {device.type}")

    resources = {"num_cpus": 1, "num_gpus": (device.type == "cuda") / job.cores}
    backend = {"client_resources": resources, "init_args": {"num_cpus": job.cores}}
    run_simulation(server, client, work.clients, backend_config=backend)
