"""Exit with an error unless the demo shows its gains: python scripts/check_demo.py RUN_DIRECTORY"""

import sys
from pathlib import Path

from fedfusion_jax.results.reader import read_run

MIN_GAINS = {"fedfusion": 0.05, "fedfusion-auto": 0.25}  # of the mean accuracy, over FedAvg's


def check_demo(run_directory: str) -> None:
    """Raise AssertionError if the run has a warning, or a gain below `MIN_GAINS`."""
    summary = read_run(run_directory).summary
    assert Path(run_directory, "components.png").exists(), "components.png is missing."
    assert not summary["warnings"], summary["warnings"]
    for algorithm, min_gain in MIN_GAINS.items():
        gain = summary["paired_differences"][algorithm]["mean"]
        assert gain > min_gain, f"{algorithm} gains {gain:.3f}; expected more than {min_gain}."
    interval = summary["paired_differences"]["fedfusion-auto"]["interval"]
    assert interval[0] > 0, f"The interval of fedfusion-auto's gain, {interval}, includes 0."


if __name__ == "__main__":
    check_demo(sys.argv[1])
