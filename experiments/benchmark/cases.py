"""The cases: who does what work."""

from typing import NamedTuple

from experiments.benchmark import encoder
from experiments.benchmark.launch import (
    FEDJAX,
    FLOWER,
    ORDINARY,
    OURS,
    PEFT,
    PEFT_TUNED,
    TUNED,
    Contender,
)
from experiments.benchmark.work import Work


class Entry(NamedTuple):
    """One row of a case's table, and one worker."""

    contender: Contender
    work: Work
    label: str = ""
    warm_cache: bool = False  # it starts from the compilation cache of the entry before it
    lasts: int = 0  # after the timed repeats it goes on to this round, for its memory


class Case(NamedTuple):
    title: str
    entries: tuple[Entry, ...]
    repeats: int = 5  # timed ones, which follow one that warms up
    whole_run: bool = False  # the repeats add up to one run, whose total time is reported

    @property
    def has_peers(self) -> bool:
        return any(entry.contender != OURS for entry in self.entries)


def _race(work: Work, *peers: Contender) -> tuple[Entry, ...]:
    return tuple(Entry(contender, work) for contender in (OURS, *peers))


def _variants(work: Work, field: str, *values: str) -> tuple[Entry, ...]:
    return tuple(Entry(OURS, work.but(**{field: value}), value) for value in values)


_MLP = Work(rounds=3)  # a shorter repeat would mostly time idle cores waking up
_TEN = Work(clients_per_round=10, rounds=20)
_CNN = Work("cnn", clients=10, examples_per_client=640, epochs=1, batch_size=64)
_RESNET = Work("resnet18", clients=2, examples_per_client=96, epochs=1, batch_size=32)
_GROUPS = Work("cnn", partition="groups:30,10,5,3,2")
_DEMO = Work(
    dataset="digits",
    partition="groups:11,4,2,2,1",
    clients=20,
    examples_per_client=24,
    batch_size=8,
    rounds=5,
    seeds=32,
)
_MANY = Work(
    algorithm="fedfusion",
    clients=10_000,
    examples_per_client=6,
    clients_per_round=100,
    batch_size=6,
    rounds=2,
)
_MILLION = Work(
    dataset="random-rows", examples_per_client=2, clients_per_round=10, batch_size=2, rounds=50
)
_LARGE = Work("resnet18", "fedfusion", clients=100, examples_per_client=2, epochs=1, batch_size=2)
_LORA = Work(
    encoder.NAME,
    dataset="random-tokens",
    clients=4,
    examples_per_client=64,
    epochs=1,
    batch_size=16,
)
_ADAPTERS = _LORA.but(clients=100, examples_per_client=8, batch_size=8)

CASES = {
    "cnn": Case("FedAvg with `cnn`", _race(_CNN, ORDINARY, TUNED, FEDJAX, FLOWER)),
    "mlp": Case("FedAvg with `mlp`", _race(_MLP, ORDINARY, TUNED, FEDJAX, FLOWER), repeats=9),
    "resnet18": Case("FedAvg with `resnet18`", _race(_RESNET, ORDINARY, TUNED), repeats=3),
    "stock-cnn": Case(
        "A user's own Flax copy of `cnn`",
        _race(_CNN.but(model="stock-cnn"), ORDINARY, TUNED),
        repeats=3,
    ),
    "vae": Case(
        "FedFusion against FedAvg",
        _variants(_GROUPS, "algorithm", "fedavg", "fedfusion", "fedfusion-auto"),
        repeats=3,
    ),
    "auto": Case(
        "`fedfusion-auto` against FedAvg, with ten clients a round",
        _variants(
            _GROUPS.but(clients_per_round=10, rounds=3), "algorithm", "fedavg", "fedfusion-auto"
        ),
    ),
    "asynchronous": Case(
        "Asynchronous steps against synchronous ones, of ten clients each",
        (
            Entry(OURS, _TEN, "fedavg"),
            Entry(OURS, _TEN.but(algorithm="fedbuff", concurrency=20), "fedbuff, 20 at work"),
            Entry(OURS, _TEN.but(algorithm="fedbuff", concurrency=40), "fedbuff, 40 at work"),
        ),
        repeats=9,
    ),
    "sweep": Case(
        "A sweep over seeds in the demo's setting",
        (
            Entry(OURS, _DEMO, "cold cache"),
            Entry(OURS, _DEMO, "warm cache", warm_cache=True),
            Entry(TUNED, _DEMO),
        ),
        whole_run=True,  # 6 × 5 rounds
    ),
    "unequal": Case(
        "Clients of unequal size",
        _variants(
            Work(examples_per_client=None, epochs=1),
            "partition",
            *("iid", "dirichlet:0.1", "quantity:0.5"),
        ),
        repeats=40,  # each is a third of a second, and they stray widely
    ),
    "scaling": Case(
        "More clients, larger cohorts and more rounds",
        (
            Entry(OURS, _MANY, "100 of 10,000 clients", lasts=200),
            Entry(OURS, _MANY.but(clients=1000), "100 of 1,000 clients"),
            Entry(OURS, _MANY.but(clients_per_round=1000, rounds=1), "1,000 of 10,000 clients"),
        ),
        repeats=3,
    ),
    "million": Case(
        "A million clients",
        tuple(
            Entry(OURS, _MILLION.but(algorithm=name, clients=count), f"{name}, {count:,} clients")
            for name in ("fedfusion-auto", "fedavg")
            for count in (1000, 1_000_000)
        ),
    ),
    "large-cohort": Case(
        "The memory of a large cohort",
        (
            Entry(OURS, _LARGE.but(algorithm="fedavg"), "fedavg"),
            Entry(OURS, _LARGE, "fedfusion"),
            Entry(OURS, _LARGE.but(layout="replay"), "fedfusion, replayed"),
            Entry(OURS, _LARGE.but(algorithm="fedfusion-auto"), "fedfusion-auto"),
            Entry(OURS, _LARGE.but(algorithm="fedfusion-auto", layout="replay"), "auto, replayed"),
        ),
        repeats=1,
    ),
    "lora": Case("FedAvg with LoRA on a text encoder", _race(_LORA, PEFT, PEFT_TUNED)),
    "lora-cohort": Case(
        "The memory of a cohort that trains adapters",
        tuple(
            Entry(
                OURS,
                _ADAPTERS.but(algorithm=name, clients_per_round=count),
                f"{name}, {count} a round",
            )
            for name in ("fedavg", "fedex-lora")
            for count in (10, 100)
        ),
        repeats=0,
    ),
    "bfloat16": Case(
        "bfloat16 against float32", _variants(_CNN, "dtype", "float32", "bfloat16"), 3
    ),
}


def quick(case: Case) -> Case:
    """The same case on next to no work, which shows that it runs and nothing about speed."""

    def shrink(entry: Entry) -> Entry:
        work = entry.work.but(
            dataset=entry.work.dataset if entry.work.model == encoder.NAME else "digits",
            partition="groups:3,1" if "groups" in entry.work.partition else entry.work.partition,
            clients=4,
            examples_per_client=16,
            clients_per_round=entry.work.clients_per_round and 3,
            concurrency=entry.work.concurrency and 3,
            epochs=1,
            batch_size=8,
            rounds=min(entry.work.rounds, 2),
            seeds=min(entry.work.seeds, 4),
        )
        return entry._replace(work=work, lasts=min(entry.lasts, 10))

    return case._replace(entries=tuple(map(shrink, case.entries)), repeats=min(case.repeats, 2))
