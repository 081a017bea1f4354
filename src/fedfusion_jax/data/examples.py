"""From examples and their labels to a `Dataset`: who trains, and what is tested on."""

import dataclasses
import re
from collections.abc import Iterable, Sequence

import numpy as np

from fedfusion_jax.data import splits
from fedfusion_jax.data.checks import listed
from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.encoding.target import TargetScale
from fedfusion_jax.data.labels import Column, in_natural_order
from fedfusion_jax.data.outputs import Arrays, with_targets
from fedfusion_jax.data.sampling import NOBODY
from fedfusion_jax.data.study import CLASSIFICATION, NEXT_TOKEN, REGRESSION, TEST_FRACTION, Study
from fedfusion_jax.data.windows import texts_of
from fedfusion_jax.errors import InputError, suggest


def labelled(
    arrays: Arrays,
    study: Study,
    target_names: Sequence[str] = (),
    content: Sequence[np.ndarray] = (),
) -> Dataset:
    """A data set with numbered classes and clients, and a held-out test set if there was none.

    `arrays` may also hold each training example's `group` and `time`. For next-token, `y` is a
    placeholder. `x` and `x_test` may stand for the features, as files or row numbers, until
    `Dataset.with_features`; the columns of `content` then tell which training examples are copies.
    """
    if "x_test" in arrays and study.test_fraction is not None:
        raise InputError("The data has a test set of its own. Leave test_fraction out.")
    if "x_test" in arrays and study.folds and not study.public:
        raise InputError("The data has a test set of its own. Leave folds out, or join the two.")
    notes: list[str] = []
    content = content or [arrays["x"]]
    arrays = arrays | {"row": np.arange(len(arrays["x"]))}
    arrays, names = with_targets(arrays, study, tuple(target_names), notes)
    clients, client_names = _clients(arrays, study, notes)
    rows, group = arrays.pop("row"), arrays.pop("group", None)
    if "group_test" in arrays:
        arrays["group_test"] = Column("group", arrays["group_test"]).rows
    no_test = {"x_test": arrays["x"][:0], "y_test": arrays["y"][:0]}
    data = Dataset(
        class_names=names,
        client_names=client_names,
        notes=tuple(notes),
        task=study.task,
        label_threshold=study.label_threshold,
        private=study.private,
        may_overlap=study.task == NEXT_TOKEN and not study.format_2,
        **(no_test | arrays | clients),  # type: ignore[arg-type]
    )
    if not study.format_2:
        kept = content if len(rows) == len(content[0]) else [column[rows] for column in content]
        data = _with_groups(data, group, kept)
    unseen = _unseen(data, study.holdout_clients)
    if study.public:  # every example shapes the encoding, and none is scored
        data = dataclasses.replace(data, x_test=data.x[:1], y_test=data.y[:1], client_test=None)
    elif study.folds:
        data = _with_fold(data, unseen, study.folds, study.fold)
    elif "x_test" not in arrays:
        data = _with_test_set(data, unseen, study.test_fraction or TEST_FRACTION)
    data = _without_clients(data, unseen) if unseen else data
    if study.format_2:
        return data
    return dataclasses.replace(data.with_unseen_clients(), target=_target_scale(data, study))


def _target_scale(data: Dataset, study: Study) -> TargetScale | None:
    stored = study.encoding
    if study.task != REGRESSION:
        return None
    if stored and stored.task == REGRESSION and stored.classes == data.class_names:
        return stored.target
    return TargetScale(squashed=True) if study.private else TargetScale.fit(data.y)


def _with_groups(data: Dataset, given: np.ndarray | None, content: Sequence[np.ndarray]) -> Dataset:
    """`data` with groups that hold together the given ones and the copies of an example."""
    group = None
    if given is not None:
        column = Column("group", given)
        group = splits.name_hashes(column.names)[column.rows]
    if data.private and group is None:
        if data.client is None:
            first = splits.copies(content)
        else:  # a copy of another client's example must not move it
            first = splits.first_rows(splits.row_hashes([*content, data.client]))
        if first is not None and data.time is None:
            group = splits.places(data.client, data.client_names, len(first))[first]
    elif not data.private:
        timed = content if data.time is None else [*content, data.time]
        if (first := splits.copies(timed)) is not None:
            group = _joined(group, first)
            repeats = int((first != np.arange(len(first))).sum())
            data = data.with_note(
                f"{repeats} examples repeat another's features, and stay on its side of a split."
            )
        for values in content if data.task != NEXT_TOKEN and data.time is None else ():
            if (
                isinstance(values[0], str)
                and (texts := texts_of(values.astype(object))) is not None
            ):
                group = _joined(np.arange(len(texts)) if group is None else group, texts)
    return dataclasses.replace(data, group=group)


def _joined(group: np.ndarray | None, other: np.ndarray) -> np.ndarray:
    """Groups that hold both kinds together, or `group` alone if too few would be left."""
    if group is None:
        return other
    joined = splits.linked(group, other)
    return group if joined is None else joined


def _clients(arrays: Arrays, study: Study, notes: list[str]) -> tuple[Arrays, tuple[str, ...]]:
    if "client" not in arrays:
        return {}, ()
    owners = {name: Column(name, arrays[name]) for name in arrays if name.startswith("client")}
    names = in_natural_order(set(owners["client"].names))
    unknown = _find_unknown_client_ids(owners.values()) if study.strict else set()
    if codes := sorted(unknown.intersection(names)):
        count = int((owners["client"].indices(tuple(codes)) != NOBODY).sum())
        raise InputError(
            f"{count} training examples have the client id {' or '.join(codes)}, which usually "
            "stands for an unknown client. Fill in their clients or remove them. If they are one "
            "client, give it an id that is not negative."
        )
    if "client_test" in owners and not study.format_2:
        if strangers := in_natural_order({*owners["client_test"].names} - {*names} - unknown):
            notes.append(f"These clients only have test examples: {listed(strangers)}.")
        names += strangers
    return {name: column.indices(names) for name, column in owners.items()}, names


def _find_unknown_client_ids(columns: Iterable[Column]) -> set[str]:
    """Return ids such as -1 and -999, unless other ids are negative too, as hashes are."""
    negative = {name for column in columns for name in column.names if re.fullmatch(r"-\d+", name)}
    return negative if all(re.fullmatch(r"-(10*|9+)", name) for name in negative) else set()


def _unseen(data: Dataset, names: Sequence[str]) -> list[int]:
    """The positions of the clients that never train."""
    if names and data.client is None:
        raise InputError(
            "holdout_clients needs data that names its clients, and this has none. Give a folder "
            "with a table or a subfolder for each site, or name a column with --client-column."
        )
    positions = {name.casefold(): at for at, name in enumerate(data.client_names)}
    positions |= {name: at for at, name in enumerate(data.client_names)}
    unseen = set()
    for name in names:
        if (at := positions.get(name, positions.get(name.casefold()))) is None:
            choices = data.client_names if len(data.client_names) <= 30 else ()
            hint = suggest(name, choices) if choices else f"There are {listed(data.client_names)}."
            raise InputError(f"There is no client {name!r} to hold out. {hint}")
        unseen.add(at)
    if names and len(unseen) == len(data.client_names):
        raise InputError("holdout_clients names every client. Leave at least one to train.")
    return sorted(unseen)


def _with_test_set(data: Dataset, unseen: list[int], fraction: float) -> Dataset:
    """`data` with a part of the examples held out, other than those of `unseen` clients."""
    apart = np.zeros(len(data.y), bool) if data.client is None else np.isin(data.client, unseen)
    rest = data.split(apart) if unseen else data
    rows = len(rest.y)
    examples = min(max(1, round(fraction * rows)), rows - len(np.unique(rest.strata)))
    if rows == 1:
        raise InputError(
            "There is only one example, so none can be held out for testing. Add more, or for a "
            "text lower --sequence-length."
        )
    if examples == 0:
        raise InputError(
            f"Each of the {rows} examples has a label of its own, so none can be held out "
            "for testing. Check that the labels are classes, not ids, or add examples."
        )
    held = np.zeros(len(data.y), bool)
    if data.private:
        held[~apart] = splits.held_out_privately(rest, fraction, 0)
    else:
        held[~apart] = splits.held_out(rest, examples, 0)
    kind = "a stratified one" if data.task == CLASSIFICATION and not data.private else "one"
    if data.time is not None:
        kind = "one of the latest examples"
    data = data.tested_on(held, among=~apart)
    return data.with_note(
        f"The data has no test set, so {kind} was held out: {len(data.y_test)} of {rows} examples, "
        "the same for every seed."
    )


def _with_fold(data: Dataset, unseen: list[int], folds: int, fold: int | None) -> Dataset:
    """`data` with one fold held out, of the examples other than those of `unseen` clients."""
    apart = np.zeros(len(data.y), bool) if data.client is None else np.isin(data.client, unseen)
    held = np.zeros(len(data.y), bool)
    held[~apart] = splits.folds_of(data.split(apart), folds) == fold
    if not held.any() or held[~apart].all():
        raise InputError(f"There are too few examples for {folds} folds. Give fewer --folds.")
    tested = data.tested_on(held, among=~apart)
    if not np.array_equal(tested.x_test, data.x[held], equal_nan=data.x.dtype.kind == "f"):
        raise InputError("The examples are overlapping windows of a text. Leave out --folds.")
    return tested.with_note(
        f"Each of {(~apart).sum()} examples is tested on in one of {folds} folds."
    )


def _without_clients(data: Dataset, unseen: list[int]) -> Dataset:
    """`data` with every example of these clients in the test set."""
    assert data.client is not None
    moved = data.split(np.isin(data.client, unseen))
    assert moved.client_test is not None
    owners = np.full(len(data.y_test), NOBODY) if data.client_test is None else data.client_test
    names = tuple(data.client_names[at] for at in unseen)
    return dataclasses.replace(
        moved,
        x_test=np.concatenate([data.x_test, moved.x_test]),
        y_test=np.concatenate([data.y_test, moved.y_test]),
        client_test=np.concatenate([owners, moved.client_test], dtype=np.int32),
        group_test=data.group_test
        if data.group_test is None
        else np.pad(data.group_test, (0, len(moved.y_test))),  # no interval counts the unseen
        unseen_clients=names,
    ).with_note(
        f"These clients never train, and their {len(moved.y_test)} examples joined the test set: "
        f"{listed(names)}."
    )
