"""An ordinary Flower client: it is the same for FedAvg and FedFusion."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from . import task

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    x, y = task.read_examples(str(context.node_config["data"]))
    model = task.network()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    server_round = message.content.config_records["config"]["server-round"]
    torch.manual_seed(hash((context.run_config["seed"], server_round)))
    task.train(model, x, y)
    metrics = MetricRecord({"num-examples": len(x)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
