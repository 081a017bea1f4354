"""Tune and test the methods for LoRA, and a transformer from nothing, on configs/wordnet-lora.toml.

Each tries the same rates on held-out training examples, under a seed that is not reported. While
its best rate is the lowest or the highest, it tries the next one too. Finished runs are kept.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from fedfusion_jax.engine import cache, devices, runner
from fedfusion_jax.results.reader import read_runs
from fedfusion_jax.results.records import Record
from fedfusion_jax.results.statistics import score
from fedfusion_jax.settings.toml import read_settings

CONFIG = Path(__file__).parent / "configs" / "wordnet-lora.toml"
RATES = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1)
FIRST = (2, 3, 4)
TUNING, TESTING = {"seeds": [100], "validation": 500}, {"seeds": [0, 1, 2]}
_FROM_NOTHING = {"model": "transformer", "lora": None, "sequence_length": None}
METHODS: dict[str, dict[str, Any]] = {
    **{
        name: {"algorithm": [name]}
        for name in ("fedavg", "ffa-lora", "fedex-lora", "fedfusion-auto")
    },
    "control": {"algorithm": ["fedfusion-auto:aggregator=fedavg,sampler=uniform"]},
    "from-nothing": _FROM_NOTHING,
    "from-nothing-for-longer": _FROM_NOTHING | {"rounds": 160},
}


def records(settings: dict[str, Any], out: Path, count: int | None) -> dict[float, list[Record]]:
    """Those of a run, or of a sweep over rates, by the rate."""
    runs = read_runs(runner.run(settings, runner.Execution(out, resume=True, devices=count)))
    return {run.config["lr"]: list(run.records) for run in runs}


def tune(settings: dict[str, Any], out: Path, count: int | None) -> dict[float, float]:
    """The held-out accuracy at each rate that was tried."""
    scores: dict[float, float] = {}
    places = list(FIRST)
    while places:
        rates = {"lr": [RATES[at] for at in places]}
        found = records(settings | TUNING | rates, out / f"tuning-{places[0]}", count)
        scores |= {rate: score(own[0]) or 0 for rate, own in found.items()}
        best = RATES.index(max(scores, key=scores.__getitem__))
        places = [at for at in (best - 1, best + 1) if at in range(len(RATES))]
        places = [at for at in places if RATES[at] not in scores]
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.fine_tuning", description=__doc__)
    parser.add_argument("dataset", help="the folder that experiments.wordnet wrote")
    parser.add_argument("--out", type=Path, default=Path("runs/fine-tuning"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--devices", type=int)
    arguments = parser.parse_args()
    devices.configure(arguments.devices)
    cache.use_compilation_cache()
    for name in arguments.methods:
        settings = read_settings(CONFIG) | {"dataset": arguments.dataset} | METHODS[name]
        settings = {key: value for key, value in settings.items() if value is not None}
        out = arguments.out / name
        tried = tune(settings, out, arguments.devices)
        rate = max(tried, key=tried.__getitem__)
        final = records(settings | TESTING | {"lr": rate}, out / "test", arguments.devices)[rate]
        scores = [100 * (score(record) or 0) for record in final]
        up, down = (
            statistics.mean(float(r.history[way].mean()) for r in final)
            / settings["clients_per_round"]
            for way in ("bytes_up", "bytes_down")
        )
        print(
            f"{name}: {statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}% at rate "
            f"{rate:g}; a client sends {up / 1e6:.3f} MB a round, and gets {down / 1e6:.3f} MB. "
            f"Held out: {', '.join(f'{tried[x]:.1%} at {x:g}' for x in sorted(tried))}.",
            flush=True,
        )


if __name__ == "__main__":
    main()
