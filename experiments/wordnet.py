"""Write WordNet's definitions of nouns with their kinds: `python -m experiments.wordnet DIR`.

WordNet 3.0 is Princeton University's (Miller, 1995), and its lexicographers sorted the nouns. The
files are those of Debian's `wordnet-base`. The ten largest kinds each give equally many examples.
"""

import argparse
import csv
import random
from pathlib import Path

KINDS = {
    **{4: "act", 5: "animal", 6: "artifact", 7: "attribute", 10: "communication"},
    **{15: "location", 18: "person", 20: "plant", 26: "state", 27: "substance"},
}
"""By the numbers of their lexicographer files."""
TRAINING, TEST = 400, 100  # of each kind


def definitions(nouns: Path) -> dict[str, str]:
    """The kind of each distinct definition, without the quotations that follow it."""
    found = {}
    for line in nouns.read_text("utf-8").splitlines():
        if not line.startswith(" ") and (kind := KINDS.get(int(line.split()[1]))):
            found[line.partition(" | ")[2].partition('; "')[0].strip()] = kind
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.wordnet", description=__doc__)
    parser.add_argument("out", type=Path, metavar="DIR", help="for train.csv and test.csv")
    parser.add_argument("--nouns", type=Path, default="/usr/share/wordnet/data.noun")
    arguments = parser.parse_args()
    if not arguments.nouns.is_file():
        parser.error(f"there is no {arguments.nouns}; install wordnet-base, or give --nouns")
    rows = sorted(definitions(arguments.nouns).items())
    random.Random(0).shuffle(rows)
    by_kind = [[row for row in rows if row[1] == kind] for kind in KINDS.values()]
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name, part in {"test": slice(TEST), "train": slice(TEST, TEST + TRAINING)}.items():
        with (arguments.out / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *(r for x in by_kind for r in x[part])])


if __name__ == "__main__":
    main()
