"""FedJAX's batching and `for_each_client`, on its default back end.

Its own `fed_avg` has no place for BatchNorm's statistics, so this is that loop with them added.
"""

from importlib import metadata
from typing import Any

import jax
import optax

from experiments.benchmark.flax_networks import StockCNN, StockMLP
from experiments.benchmark.work import CLASSES, LEARNING_RATE, MOMENTUM, Job, Serve, Split


def main(job: Job, serve: Serve) -> None:
    jax.tree_map = jax.tree.map  # FedJAX 0.0.17 uses a name that JAX has dropped
    import fedjax

    if jax.default_backend() != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")
    work, split = job.work, Split.read(job.split_file)
    network = {"cnn": StockCNN, "mlp": StockMLP}[work.model](CLASSES)
    optimizer = fedjax.optimizers.sgd(LEARNING_RATE, MOMENTUM)
    held = [split.client(0, client) for client in range(work.clients)]
    datasets = [fedjax.ClientDataset({"x": x, "y": y}) for x, y in held]
    examples = int(split.size.sum())
    variables = jax.jit(network.init)(jax.random.key(0), held[0][0][:1])

    def begin(variables: Any, _: None) -> Any:
        return variables, optimizer.init(variables["params"]), jax.numpy.zeros(())

    def step(carry: Any, batch: Any) -> Any:
        variables, moments, total = carry

        def objective(params: Any) -> Any:
            current = variables | {"params": params}
            logits, measured = network.apply(current, batch["x"], True, mutable="batch_stats")
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
            return losses.mean(), measured

        (loss, measured), grads = jax.value_and_grad(objective, has_aux=True)(variables["params"])
        moments, params = optimizer.apply(grads, moments, variables["params"])
        return {"params": params, **measured}, moments, total + loss * len(batch["y"])

    train = fedjax.for_each_client(begin, step, lambda _, carry: (carry[0], carry[2]))

    def repeat() -> float:
        nonlocal variables
        for _ in range(work.rounds):
            clients = [
                (
                    k,
                    own.shuffle_repeat_batch(batch_size=work.batch_size, num_epochs=work.epochs),
                    None,
                )
                for k, own in enumerate(datasets)
            ]
            replies = list(train(variables, clients))
            weighted = ((model, len(datasets[k])) for k, (model, _) in replies)
            variables = fedjax.tree_util.tree_mean(weighted)
        jax.block_until_ready(variables)
        return sum(float(total) for _, (_, total) in replies) / (examples * work.epochs)

    version = f"FedJAX {metadata.version('fedjax')}, JAX {jax.__version__}"
    serve(repeat, version=version, device=f"1 × {jax.devices()[0].device_kind}")
