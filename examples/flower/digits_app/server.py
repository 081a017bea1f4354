"""The server, where FedFusion takes FedAvg's place."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, MetricRecord, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from fedfusion_jax.integrations.flower import FedFusion

from . import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config: dict[str, Any] = dict(context.run_config)
    torch.manual_seed(config["seed"])
    model = task.network()
    x, y = task.read_examples(config["test-data"])
    replies: list[RecordDict] = []

    def note_replies(contents: list[RecordDict], weighted_by: str) -> MetricRecord:
        replies.extend(contents)
        return MetricRecord({"replies": len(contents)})

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        model.load_state_dict(arrays.to_torch_state_dict())
        accuracy = task.accuracy(model, x, y)
        row = {"round": server_round, "replies": len(replies), "accuracy": accuracy}
        replies.clear()
        with Path(config["results"]).open("a") as results:
            results.write(json.dumps(row) + "\n")
        return MetricRecord({"accuracy": accuracy})

    # Wait here, not with `min_available_nodes`, which would wait for a dead client for ever.
    while len(list(grid.get_node_ids())) < config["clients"]:
        time.sleep(0.5)
    options: dict[str, Any] = {"fraction_evaluate": 0.0, "train_metrics_aggr_fn": note_replies}
    strategy = FedAvg(**options) if config["strategy"] == "fedavg" else FedFusion(**options)
    strategy.start(
        grid,
        ArrayRecord(model.state_dict()),
        num_rounds=config["rounds"],
        timeout=config["timeout"],
        evaluate_fn=evaluate,
    )
