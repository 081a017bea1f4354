"""Run the example on real Flower processes, on loopback, and compare FedFusion with FedAvg."""

import argparse
import json
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from federation import Federation, isolate, kill

STRATEGIES = ("fedavg", "fedfusion")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES, help="to compare")
    add("--seeds", nargs="+", type=int, default=[0], help="for the data, the model and the batches")
    add("--groups", nargs="+", type=int, default=[4, 1], help="the clients in each group")
    add("--rounds", type=int, default=3, help="in each run")
    add("--kill-after", type=int, metavar="ROUND", help="kill the first client after this round")
    add("--gently", action="store_true", help="kill it with SIGTERM, so that Flower knows at once")
    add("--timeout", type=float, default=120, help="seconds that a round waits for replies")
    arguments = parser.parse_args()
    if min(arguments.groups) < 1 or len(arguments.groups) > 10 or arguments.rounds < 1:
        parser.error("give at most 10 groups, each of at least 1 client, and at least 1 round")
    if sum(arguments.groups) - (arguments.kill_after is not None) < 2:
        parser.error("Flower needs at least 2 living clients")
    return arguments


def run_once(strategy: str, seed: int, arguments: argparse.Namespace) -> float:
    """Start a federation, print each round's result, and return the final test accuracy."""
    from shards import write_shards  # after `isolate`, so that scikit-learn is loaded once

    with tempfile.TemporaryDirectory() as name, Federation(Path(name)) as federation:
        data, test = write_shards(federation.folder, arguments.groups, seed)
        results = federation.folder / "results.jsonl"
        results.touch()
        federation.start(data)
        config = {
            "strategy": strategy,
            "seed": seed,
            "rounds": arguments.rounds,
            "clients": len(data),
            "timeout": arguments.timeout,
            "test-data": str(test),
            "results": str(results),
        }
        run = federation.submit(Path(__file__).parent, config)
        shown, living = 0, dict(enumerate(federation.nodes))
        while True:
            ended = run.poll() is not None
            for line in results.read_text().split("\n")[shown:-1]:
                shown += 1
                row = json.loads(line)
                if row["round"]:
                    print(
                        f"{strategy} seed {seed} round {row['round']}: {row['replies']} replies, "
                        f"accuracy {100 * row['accuracy']:.1f}",
                        flush=True,
                    )
                if row["round"] == arguments.rounds:
                    return 100 * row["accuracy"]
                if row["round"] == arguments.kill_after:
                    kill(living.pop(0), arguments.gently)
                    print("Killed client 0", flush=True)
            if ended:
                raise SystemExit(f"The run ended early:\n{federation.log('run')}")
            for number, node in living.items():
                if node.poll() is not None:
                    raise SystemExit(f"Client {number} ended:\n{federation.log(f'node{number}')}")
            time.sleep(0.2)


def summarise(label: str, values: list[float]) -> None:
    spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    print(f"{label}: {statistics.mean(values):.1f}{spread}")


def main() -> None:
    arguments = parse_arguments()
    isolated = isolate()
    print("Network:", "only loopback exists" if isolated else "listening on loopback", flush=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the processes are ended
    scores = {
        strategy: [run_once(strategy, seed, arguments) for seed in arguments.seeds]
        for strategy in arguments.strategies
    }
    for strategy, values in scores.items():
        summarise(strategy, values)
    if len(scores) == 2:
        pairs = zip(scores["fedfusion"], scores["fedavg"], strict=True)
        summarise("fedfusion - fedavg", [fused - averaged for fused, averaged in pairs])


if __name__ == "__main__":
    main()
