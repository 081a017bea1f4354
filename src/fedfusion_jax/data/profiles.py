"""The clients' devices, from a named distribution or from a table of real ones."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np

from fedfusion_jax.core.profiles import BYTES_DOWN, BYTES_UP, SECONDS_PER_EXAMPLE, Profiles
from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.folders import DataFile
from fedfusion_jax.data.rule import Partition
from fedfusion_jax.errors import InputError, require_range, suggest, warn

_USUAL = {
    "seconds_per_example": SECONDS_PER_EXAMPLE,
    "up": BYTES_UP,
    "down": BYTES_DOWN,
    "dropout": 0.0,
}
_FORMS = "equal, lognormal:sigma=1, groups:1,1,5 or the path of a table"
_SMALLEST, _LARGEST = 1e-9, 1e15


def profiles_for(
    spec: str | Path, dataset: Dataset, partition: Partition, clients: int, seed: int
) -> Profiles:
    """The devices that `spec` describes; see `federate`."""
    rng, (name, _, rest) = np.random.default_rng([seed, 1]), str(spec).partition(":")
    if name.lower() not in ("equal", "lognormal", "groups"):
        names = [own for own, _ in partition.names(dataset) or ()] or list(map(str, range(clients)))
        return _from_table(Path(spec), names, rng)
    known = _USUAL | ({"sigma": 1.0} if name.lower() == "lognormal" else {})
    words = [word.strip().rpartition("=") for word in rest.split(",") if word.strip()]
    try:
        listed = [float(value) for option, _, value in words if not option]
        options = known | {option.replace("-", "_"): float(x) for option, _, x in words if option}
    except ValueError:
        raise InputError(f"Cannot read the profiles {spec!r}. Write {_FORMS}.") from None
    for option in options.keys() - known.keys():
        raise InputError(f"The profiles {name} have no option {option!r}. {suggest(option, known)}")
    if listed and name.lower() != "groups":
        raise InputError(f"Name each number in the profiles {spec!r}, as in lognormal:sigma=1.")
    require_range("sigma", sigma := options.pop("sigma", 0), 0, 5, closed=True)
    for option, value in [*options.items(), *(("a group's slowness", x) for x in listed)]:
        require_range(option, value, *((0, 1) if option == "dropout" else (_SMALLEST, _LARGEST)))
    if name.lower() != "groups":
        return Profiles.of(jnp.asarray(rng.lognormal(0, sigma, clients)), **options)
    group = partition.groups_of(dataset)
    if group is None or len(listed) != group.max() + 1:
        has = "no groups" if group is None else f"{group.max() + 1} groups"
        raise InputError(
            f"The profiles {spec} give {len(listed)} slownesses, and the partition {partition} has "
            f"{has}. Give one for each group, domain or site."
        )
    return Profiles.of(jnp.array(listed)[group], **options)


def _from_table(path: Path, clients: list[str], rng: np.random.Generator) -> Profiles:
    """Rows go to clients by a `client` column, else in order if as many, else at random."""
    from fedfusion_jax.data.tables import numbers, reading  # Arrow is slow to import

    if not path.is_file():
        raise InputError(f"The profiles {str(path)!r} name no file. Write {_FORMS}.")
    advice = (
        "A table of profiles has seconds_per_example, and may have client, up, down and dropout."
    )
    table = reading.read_file(DataFile(path), {}, "seconds_per_example", advice, ())
    found = {option: column for option in _USUAL if (column := table.find(option))}
    if "seconds_per_example" not in found:
        raise InputError(f"{path} has no column seconds_per_example. {advice}")
    for column in sorted(table.columns.keys() - {*found.values(), table.find("client")}):
        warn(f"The column {column!r} of {path} is not used. {advice}")
    given = dict(zip(found, numbers.read_numbers(table, list(found.values()))[0], strict=True))
    for option, values in given.items():
        least, below = (0, 1) if option == "dropout" else (_SMALLEST, _LARGEST)
        fix = f"is not a number of at least {least:g} and below {below:g}. Correct it."
        table.refuse(found[option], ~((values >= least) & (values < below)), fix)
    rows = (
        np.arange(len(table))
        if len(table) == len(clients)
        else rng.integers(len(table), size=len(clients))
    )
    if column := table.find("client"):
        texts, codes = table.cells(column)
        places = {texts[code]: row for row, code in enumerate(codes)}
        table.refuse(
            column,
            np.isin(range(len(table)), [*places.values()], invert=True),
            "has two rows. Keep one.",
        )
        for name in (name for name in clients if name not in places):
            raise InputError(f"{path} has no row for the client {name!r}. Add one.")
        rows = np.array([places[name] for name in clients])
    columns = (given.get(option, np.full(len(table), usual)) for option, usual in _USUAL.items())
    return Profiles(*(jnp.asarray(values[rows], jnp.float32) for values in columns))
