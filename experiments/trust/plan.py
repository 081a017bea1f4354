"""The runs behind each table, as settings of `fedfusion run`."""

import itertools
from typing import Any, NamedTuple

SEEDS = [0, 1, 2]
TUNING = {"seeds": [100], "validation": 3000}
STANDARD = {
    "clients": 50,
    "examples_per_client": 300,
    "model": "mlp",
    "local_epochs": 2,
    "batch_size": 50,
    "lr": 0.01,
    "momentum": 0.9,
    "rounds": 40,
    "seeds": SEEDS,
}
MANY_CLIENTS = {
    "partition": "iid",
    "clients": 3000,
    "clients_per_round": 100,
    "model": "mlp",
    "local_epochs": 1,
    "batch_size": 20,
    "momentum": 0.0,
    "rounds": 100,
    "eval_every": 5,
    "seeds": SEEDS,
}
ONE_STEP = {
    "partition": "shards:1",
    "clients": 25,
    "examples_per_client": 100,
    "model": "linear",
    "local_epochs": 1,
    "batch_size": 100,
    "lr": 0.03,
    "momentum": 0.0,
    "rounds": 600,
    "eval_every": 30,
    "seeds": SEEDS,
    "attack": "mimic",
    "attackers": 5,
}
NOT_PRIVATE = "fedavg:sampler=poisson"
FIVE_SEEDS = {"seeds": [0, 1, 2, 3, 4]}
ADULT = MANY_CLIENTS | FIVE_SEEDS | {"model": "linear"}
ADULT_RATES = {  # by algorithm and encoding; the best in `adult-tuning`
    (NOT_PRIVATE, "fitted"): 1.6,
    (NOT_PRIVATE, "unfitted"): 0.1,
    ("dp-fedavg:noise=0", "unfitted"): 0.4,
    ("dp-fedavg:epsilon=8", "unfitted"): 0.4,
    ("dp-fedavg:epsilon=2", "unfitted"): 0.4,
    ("dp-fedavg:epsilon=2", "public"): 1.6,
}
ROBUST = (
    "krum:byzantine=5",
    "median",
    "fedavg:aggregator=geometric-median",
    "fedavg:aggregator=centered-clip,radius=0.3",
)


class Trial(NamedTuple):
    """One algorithm under all its seeds. `varied` are the settings that its table varies."""

    algorithm: str
    common: dict[str, Any]
    varied: dict[str, Any]

    @property
    def condition(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.varied.items())


def _grid(
    algorithms: tuple[str, ...], common: dict[str, Any], **axes: tuple[Any, ...]
) -> list[Trial]:
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    return [Trial(algorithm, common, point) for point in points for algorithm in algorithms]


def _in_buckets(algorithm: str) -> str:
    return f"{algorithm}{',' if ':' in algorithm else ':'}buckets=2"


TABLES = {
    "privacy-tuning": _grid(
        ("dp-fedavg:epsilon=2", NOT_PRIVATE),
        MANY_CLIENTS | TUNING,
        lr=(0.1, 0.4),
    ),
    "privacy": _grid(
        ("dp-fedavg:epsilon=2", NOT_PRIVATE, "dp-fedavg:epsilon=8"),
        MANY_CLIENTS | FIVE_SEEDS | {"lr": 0.1},
    ),
    "adult-tuning": [
        Trial(algorithm, ADULT | TUNING, {"encoding": encoding, "lr": lr})
        for (algorithm, encoding), lr in itertools.product(ADULT_RATES, (0.1, 0.4, 1.6))
    ],
    "adult": [
        Trial(algorithm, ADULT | {"lr": lr}, {"encoding": encoding})
        for (algorithm, encoding), lr in ADULT_RATES.items()
    ],
    "compression": _grid(
        (
            "fedavg",
            "fedavg:compress=topk",
            "fedavg:compress=sign",
            "fedavg:compress=quantize,bits=2,rotate=true",
        ),
        STANDARD | {"partition": "iid"},
    ),
    "mimic": _grid(("fedavg", *ROBUST, *map(_in_buckets, ROBUST)), ONE_STEP),
}
