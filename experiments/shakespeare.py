"""A federated transformer against a bigram model, on a play whose speakers are the clients.

python -m experiments.shakespeare shakespeare.txt
"""

import argparse

import jax
import numpy as np
import optax

import fedfusion_jax as ff

SMOOTHINGS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1)


def bigram_perplexity(dataset: ff.Dataset, smoothing: float) -> float:
    """Of counts over all the training text, with `smoothing` added to each."""
    counts = np.full((dataset.classes,) * 2, float(smoothing))
    np.add.at(counts, (dataset.x, dataset.y), 1)
    counts[:, 0] = 0  # padding is never a target
    chances = (counts / counts.sum(1, keepdims=True))[dataset.x_test, dataset.y_test]
    return float(np.exp(-np.log(chances[dataset.y_test > 0]).mean()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("play")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--lr", type=float, default=0.5)
    parser.add_argument("--tune", action="store_true", help="score on held-out training text")
    given = parser.parse_args()

    dataset = ff.load(given.play, task="next-token", sequence_length=32)
    tuning = dataset.validation_split(0.1)
    smoothing = min(SMOOTHINGS, key=lambda each: bigram_perplexity(tuning, each))
    dataset = tuning if given.tune else dataset
    print(f"{dataset}, {len(dataset.client_names)} speakers")
    print(f"bigram (smoothing {smoothing}): {bigram_perplexity(dataset, smoothing):.2f}")

    model = ff.models.Transformer(dataset.classes)
    algorithm = ff.fedavg(model, optax.sgd(given.lr), local_epochs=1, batch_size=8)

    @jax.jit
    def perplexity(key: jax.Array, data: ff.FederatedData) -> jax.Array:
        state, rounds = ff.init(key, algorithm, data), given.rounds
        _, history = ff.simulate(
            algorithm, state, data, rounds, clients_per_round=10, eval_every=rounds
        )
        return history.test_perplexity[-1]

    scores = []
    for seed in given.seeds:
        scores.append(perplexity(jax.random.key(seed), ff.federate(dataset, "natural", seed=seed)))
        print(f"transformer, seed {seed}: {scores[-1]:.2f}", flush=True)
    if len(scores) > 1:
        print(f"transformer: {np.mean(scores):.2f} ± {np.std(scores, ddof=1):.2f}")


if __name__ == "__main__":
    main()
