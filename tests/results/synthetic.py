"""Made-up run folders, for testing what reads them without training anything."""

import dataclasses
import json

import numpy as np
import tomli_w

from fedfusion_jax.results.influence import Influence, influence
from fedfusion_jax.results.records import Scoring
from fedfusion_jax.runs.results import Record, write_results

AWKWARD = ["<b>x</b>", "=1+1", "a_b$", "$x^$"]


def label_counts(seed, clients=6, classes=4):
    """Unbalanced groups: a client holds the two classes of its group."""
    rng = np.random.default_rng(seed)
    counts = np.zeros((clients, classes), int)
    for client, group in enumerate(groups(clients, classes)):
        counts[client, 2 * group : 2 * group + 2] = rng.integers(10, 30, 2)[:classes]
    return counts


def groups(clients, classes):
    return (np.linspace(0, 0.999, clients) ** 2 * (classes // 2)).astype(int)


def record(algorithm, seed, accuracy, clients=6, classes=4, cohort=None, diverged=False):
    """A record with the given test accuracy per round; NaN marks a round without evaluation."""
    rng = np.random.default_rng(seed)
    accuracy = np.asarray(accuracy, np.float32)
    rounds, cohort = len(accuracy), cohort or clients
    ids = np.array([rng.permutation(clients)[:cohort] for _ in range(rounds)], int)
    ids = ids.reshape(rounds, cohort)
    sizes = label_counts(seed, clients, classes).sum(axis=1)[ids]
    history = {
        "round": np.arange(1, rounds + 1),
        "evaluated": ~np.isnan(accuracy),
        "train_loss": (2 / np.arange(1, rounds + 1) ** 0.7).astype(np.float32),
        "test_accuracy": accuracy,
        "test_loss": 2 * (1 - accuracy),
        "class_accuracy": accuracy[:, None] * rng.uniform(0.5, 1, (rounds, classes)),
        "client_accuracy_weighted": accuracy * 0.9,
        "client_accuracy_mean": accuracy * 0.8,
        "client_accuracy_worst": accuracy * 0.3,
        "clients": ids,
        "weights": sizes / sizes.sum(axis=1, keepdims=True),
        "dropped": np.zeros(rounds, int),
    }
    if algorithm == "centralized":
        history |= {"clients": np.full((rounds, 1), -1), "weights": np.ones((rounds, 1))}
    if "fusion" in algorithm:
        allocations = np.eye(15)[groups(clients, classes)[ids] % 15]
        mass = sizes[..., None] * allocations
        weights = (mass / np.maximum(mass.sum(axis=1, keepdims=True), 1)).sum(axis=2)
        used = allocations.any(axis=1)
        history |= {
            "weights": weights / weights.sum(axis=1, keepdims=True),
            "allocations": allocations,
            "component_weights": used / used.sum(axis=1, keepdims=True),
            "elbo": -rng.uniform(100, 200, rounds),
            "vae_steps": rng.integers(100, 300, rounds),
            "fallback": np.zeros(rounds, bool),
        }
    federated = algorithm not in ("centralized", "oracle")
    return Record(algorithm, seed, history, federated, rounds if diverged else None)


def with_empty_places(given, sizes, clients=6):
    """`given` with only its first `sizes[round]` places taken."""
    empty = np.arange(given.history["clients"].shape[1]) >= np.array(sizes)[:, None]
    given.history["clients"][empty], given.history["weights"][empty] = clients, 0
    given.history["train_loss"][empty.all(axis=1)] = np.nan
    if given.fused:
        given.history["allocations"][empty] = 0
    return given


def flat(scores, rounds=6):
    """Records whose accuracy is constant: `scores[algorithm][seed]`."""
    return [
        record(algorithm, seed, [score] * rounds)
        for algorithm, by_seed in scores.items()
        for seed, score in enumerate(by_seed)
    ]


def scored_on_rows(algorithm, seed, hits, clients=6):
    """A record that is right on the test examples that `hits` marks."""
    rows = np.arange(len(hits))
    moves = (influence("accuracy", hits, hits, sets) for sets in (0 * rows, rows % clients))
    found = Influence(*moves, rows % clients, rows, 0 * rows, "accuracy")
    return dataclasses.replace(record(algorithm, seed, [hits.mean()] * 2), influence=found)


def timed(algorithm, seed, accuracy, seconds):
    """A record with a clock, whose rounds send 1 kB up and 2 kB down."""
    given, each = record(algorithm, seed, accuracy), np.ones(len(seconds))
    given.history.update(seconds=each * seconds, bytes_up=1e3 * each, bytes_down=2e3 * each)
    return given


def write_tuning(folder, first, rival):
    """Three trials of each of two algorithms, of which the first trial wins."""
    lr = {"lr": {"low": 0.001, "high": 1.0, "log": True}}
    search = {"winner": {"lr": 0.1, "norm_stats": "pooled"}, "trial": 0, "score": 0.8}
    ranges = {first: lr, rival: lr | {"norm_stats": {"choices": ["auto", "pooled"]}}}
    tuning = {"format_version": 3, "trials": 3, "metric": "accuracy", "validation": 200}
    tuning |= {"seeds": [100], "rival": rival}
    tuning["algorithms"] = {k: search | {"ranges": x, "widened": ["lr"]} for k, x in ranges.items()}
    (folder / "tuning.json").write_text(json.dumps(tuning))
    trials = ["0,0.1,pooled,0.8,complete", "1,0.01,auto,0.5,pruned", "2,1,auto,,diverged"]
    rows = [f"{name},{trial}" for name in ranges for trial in trials]
    (folder / "trials.csv").write_text(
        "\n".join(["algorithm,trial,lr,norm_stats,score,state", *rows])
    )
    return folder


def regression(algorithm, seed, rmse, by_client=(1, 2, 3, 4, 5, 6)):
    """A record that is scored by its RMSE per round."""
    given = record(algorithm, seed, np.zeros(len(rmse)))
    history = {k: x * np.nan if "accuracy" in k else x for k, x in given.history.items()}
    del history["class_accuracy"]
    history |= {"test_rmse": np.array(rmse, float), "test_r2": 1 - np.square(rmse) / 100}
    own = {"test_examples": np.arange(10, 16), "test_rmse": np.array(by_client, float)}
    return dataclasses.replace(
        given, history=history, scoring=Scoring("rmse", ("rmse", "loss")), by_client=own
    )


def write_run(
    folder,
    records,
    shape=(6, 4),
    class_names=None,
    client_names=None,
    extra=(),
    sites=(),
    unseen=(),
    **settings,
):
    seeds = list(dict.fromkeys(record.seed for record in records))
    config = {
        "format_version": 1,
        "dataset": "digits",
        "partition": "groups:4,2",
        "clients": shape[0],
        "model": "mlp",
        "algorithm": list(dict.fromkeys(record.algorithm for record in records)),
        "seeds": seeds,
        "rounds": max((record.rounds for record in records), default=1),
        "lr": 0.01,
    }
    counts = {seed: label_counts(seed, *shape) for seed in seeds}
    extra = {"compile_seconds": 1.5, "versions": {"jax": "0.10.2"}, **dict(extra)}
    write_results(
        folder,
        records,
        counts,
        class_names,
        client_names,
        extra,
        sites=sites,
        unseen_clients=unseen,
    )
    (folder / "config.toml").write_text(tomli_w.dumps(config | settings), encoding="utf-8")
    return folder
