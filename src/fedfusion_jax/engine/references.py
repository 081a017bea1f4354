"""What a score is judged against: the score of guessing, and the sampling of the test examples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedfusion_jax.core.federation import Examples, FederatedData
from fedfusion_jax.data import Dataset
from fedfusion_jax.data.windows import windows_of
from fedfusion_jax.engine.devices import Arrays
from fedfusion_jax.evaluation.scoring import EXAMPLES
from fedfusion_jax.results.influence import Influence, influence
from fedfusion_jax.tasks import TASKS

_WINDOWS_IN_A_GROUP = 10  # widths of text; nearly all that overlap then share a group


def _owners(examples: Examples) -> np.ndarray:
    """`Examples.owners`, without compiling anything."""
    index, size = np.asarray(examples.index), np.asarray(examples.size)
    owners = np.full(len(index), len(size), np.int32)
    owners[index[: size.sum()]] = np.repeat(np.arange(len(size)), size)
    return owners


def summary_of(seeds: Sequence["References"]) -> dict[str, Any]:
    """The entries of summary.json that come from the references of a run's seeds."""
    guessing = {name: np.mean([own.guessing[name] for own in seeds]) for name in seeds[0].guessing}
    return {"test_examples": seeds[0].examples, "guessing": guessing}


class References:
    """Those of one federation, on the examples that the `test_` scores cover."""

    def __init__(self, dataset: Dataset, data: FederatedData) -> None:
        y, clients = np.asarray(data.test.y), _owners(data.test)
        self._seen = np.ones(len(y), bool) if data.unseen is None else ~np.asarray(data.unseen)
        self._seen |= not self._seen.any()  # a test set of unseen clients only is scored whole
        self._y, self._client, self._metric = (
            y[self._seen],
            clients[self._seen],
            TASKS[data.task].main,
        )
        group = np.arange(len(y)) if dataset.group_test is None else dataset.group_test
        if dataset.may_overlap and (windows := windows_of(dataset.x_test)):
            spans = windows.starts // (_WINDOWS_IN_A_GROUP * windows.width)
            group = spans if len(np.unique(spans)) < len(np.unique(group)) else group
        self._group = np.unique(group[self._seen], return_inverse=True)[1].astype(np.int32)
        self.examples, self._sizes = len(self._y), np.asarray(data.test.size)
        with np.errstate(all="ignore"):
            self.guessing, self._guessed = self._guessing(dataset, data)

    def by_client(self, latest: Arrays) -> Arrays:
        """A record's scores by client, from what the latest test gave, if there was one."""
        scores = {f"test_{name}": x for name, x in sorted(latest.items()) if name not in EXAMPLES}
        return {"test_examples": self._sizes, **scores, "guessing": self._guessed}

    def influence(self, latest: Arrays) -> Influence | None:
        """The examples' influence, from what the latest test gave; None if that lacks them."""
        if not latest.keys() >= set(EXAMPLES):
            return None
        overall, own = (latest[name] for name in EXAMPLES)
        nothing = np.zeros_like(self._client)
        moves = (
            influence(
                self._metric, values.reshape(len(self._seen), -1)[self._seen], self._y, sets
            ).astype(np.float32)
            for values, sets in ((overall, nothing), (own, self._client))
        )
        return Influence._make([*moves, self._client, self._group, nothing, self._metric])

    def _guessing(
        self, dataset: Dataset, data: FederatedData
    ) -> tuple[dict[str, float], np.ndarray]:
        """The scores of a model that ignores its input, and each client's main one with its own."""
        y, client, count = self._y, self._client, data.clients

        def means(values: np.ndarray, of: np.ndarray = client) -> np.ndarray:
            sums = np.zeros((count + 1, *values.shape[1:]))
            np.add.at(sums, of, values)
            return (sums.T / np.bincount(of, minlength=count + 1)).T

        if data.task == "multilabel":
            return {"test_auc": 0.5}, np.full(count, 0.5)
        if data.task == "classification":
            counts = np.asarray(data.label_counts)
            hits, classes = y == counts.sum(0).argmax(), len(np.unique(y))
            scores = {"test_accuracy": hits.mean(), "test_auc": 0.5}
            scores["test_balanced_accuracy"] = hits.any() / classes
            return scores, means(y == np.append(counts.argmax(1), 0)[client])[:count]
        trainer = _owners(data.train)
        known = dataset.y[trainer < count]
        if data.task == "next-token":
            counts = np.bincount(known[known > 0], minlength=dataset.classes) + 0.5
            losses = np.where(y > 0, -np.log(counts / counts[1:].sum())[y], 0).sum(1)
            tokens = (y > 0).sum(1)
            scores = {"test_perplexity": np.exp(losses.sum() / tokens.sum())}
            scores["test_accuracy"] = (y == counts.argmax()).sum() / tokens.sum()
            return scores, np.exp(means(losses) / means(tokens))[:count]
        y, known = (np.reshape(x, (len(x), -1)).astype(float) for x in (y, known))
        errors, own = y - known.mean(0), y - means(known, trainer[trainer < count])[client]
        squares = np.square(errors).mean(0)
        scores = {"test_rmse": np.sqrt(squares).mean(), "test_mae": np.abs(errors).mean()}
        scores["test_r2"] = 1 - (squares / y.var(0)).mean()
        return scores, np.sqrt(means(np.square(own))).mean(1)[:count]
