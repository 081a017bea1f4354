"""The strategy that fits the VAE to each round's replies."""

import logging
import math
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from fedfusion_jax.errors import InputError
from fedfusion_jax.fusion import FusionSettings
from fedfusion_jax.integrations.averaging import average
from fedfusion_jax.integrations.clients import (
    Client,
    Spec,
    diverged,
    require_same_layout,
    stored_dtype,
)
from fedfusion_jax.integrations.conventions import LayerChoice, find_norm_layers
from fedfusion_jax.integrations.weighing import Diagnostics, require_usable_features, weigh

_LOG = logging.getLogger("flwr")


class FusedRound(NamedTuple):
    """The nodes that were fused in one round, in the order of the diagnostics' rows."""

    nodes: tuple[int, ...]
    diagnostics: Diagnostics


class _Update(NamedTuple):
    reply: Message
    client: Client
    checksum: int


class FedFusion(FedAvg):
    """A replacement for Flower's `FedAvg`, whose arguments it takes too.

    A reply that failed, is empty, has no examples, holds NaN or new infinities or differs in layout
    from most others is logged and left out. A round with no usable reply keeps the global model.

    Args:
      settings: the defaults if not given.
      norm_layers: the layers to read, in place of those recognised; see `fuse`.
      seed: round r fits the VAE with `jax.random.fold_in(jax.random.key(seed), r)`.

    Attributes:
      history: a `FusedRound` for each round that had a usable reply, by its number.
    """

    def __init__(
        self,
        *args: Any,
        settings: FusionSettings | None = None,
        norm_layers: Sequence[LayerChoice] | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        for name in ("train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"):
            if getattr(self, name) is aggregate_metricrecords:
                setattr(self, name, _mean_metrics)
        # JAX would otherwise take 75% of a GPU that the clients may share, to fit a tiny VAE.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self.settings, self.norm_layers, self.seed = settings, norm_layers, seed
        self.history: dict[int, FusedRound] = {}
        self._sent: frozenset[tuple[str, Spec]] = frozenset()
        self._masks: dict[str, int | None] = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        model = as_client("the global model", arrays)
        specs = model.specs
        self._sent = frozenset(specs.items())
        self._masks = _masks(model)
        if specs and server_round == 1:  # refuse an unsuitable model before anyone trains it
            names = [layer.name for layer in find_norm_layers(specs, self.norm_layers)]
            _LOG.info("FedFusion reads the normalisation layers %s", ", ".join(names))
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        updates = self._usable_updates(replies)
        if not updates:
            _LOG.warning("FedFusion: no usable reply, so the global model stays as it is")
            return None, None
        clients = [update.client for update in updates]
        examples = [self._examples(update.reply) for update in updates]
        nodes = tuple(update.reply.metadata.src_node_id for update in updates)
        diagnostics = self._weigh(server_round, nodes, clients, examples)
        self.history[server_round] = FusedRound(nodes, diagnostics)
        components = len(set(diagnostics.main_components))
        _LOG.info("FedFusion: fused %d replies in %d components", len(nodes), components)

        tensors = average(clients, diagnostics.weights)
        arrays = ArrayRecord({name: Array(tensor) for name, tensor in tensors.items()})
        contents = [update.reply.content for update in updates]
        return arrays, self.train_metrics_aggr_fn(contents, self.weighted_by_key)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        contents = [reply.content for reply in _passing(replies, self._examples)]
        return self.evaluate_metrics_aggr_fn(contents, self.weighted_by_key) if contents else None

    def _key(self, number: int) -> jax.Array:
        return jax.random.fold_in(jax.random.key(self.seed), number)

    def _weigh(
        self, number: int, nodes: Sequence[int], clients: list[Client], examples: list[float]
    ) -> Diagnostics:
        diagnostics = weigh(clients, examples, self._key(number), self.settings, self.norm_layers)
        if diagnostics.warning:
            _LOG.warning("FedFusion: %s", diagnostics.warning)
        return diagnostics

    def _examples(self, reply: Message) -> float:
        node = f"node {reply.metadata.src_node_id}"
        if reply.has_error():
            raise InputError(f"{node} failed: {reply.error.reason}")
        records = list(reply.content.metric_records.values())
        count = records[0].get(self.weighted_by_key) if len(records) == 1 else None
        if not isinstance(count, int | float) or not 0 < count < math.inf:
            raise InputError(
                f"{node} must send one MetricRecord with a positive {self.weighted_by_key!r}."
            )
        return count

    def _usable_updates(self, replies: Iterable[Message]) -> list[_Update]:
        def has_model(reply: Message) -> None:
            self._examples(reply)
            records = list(reply.content.array_records.values())
            if len(records) != 1 or not records[0]:
                raise InputError(f"node {reply.metadata.src_node_id} must send one ArrayRecord.")

        # Node ids and the order of arrival differ from run to run, and must not reach the VAE.
        updates = sorted(map(_update, _passing(replies, has_model)), key=lambda u: u.checksum)
        if not updates:
            return []
        # Clients may return only a part of the global model, so that only settles a tie.
        layouts = [frozenset(update.client.specs.items()) for update in updates]
        votes = Counter(layouts)
        usual = max(votes, key=lambda layout: (votes[layout], layout == self._sent))
        reference = updates[layouts.index(usual)].client

        def is_sound(update: _Update) -> None:
            require_same_layout(update.client, reference)
            layers = find_norm_layers(reference.specs, self.norm_layers)
            require_usable_features(update.client, layers)
            masks[update.client.label] = _masks(update.client)

        def has_known_masks(update: _Update) -> None:
            for name, found in masks[update.client.label].items():
                if found != expected[name]:
                    raise diverged(update.client.label, name, "infinities of its own")

        masks: dict[str, dict[str, int | None]] = {}
        sound = _passing(updates, is_sound)
        expected = {name: _shared(m[name] for m in masks.values()) for name in reference.specs}
        expected |= self._masks
        return _passing(sound, has_known_masks)


def _masks(client: Client) -> dict[str, int | None]:
    """For each tensor, a checksum of its infinities if it has any, as an attention mask does."""
    return {
        name: zlib.crc32(at.tobytes() + tensor[at].tobytes())
        if (at := np.isinf(tensor)).any()
        else None
        for name, tensor in client.read(client.specs, masks=True)
    }


def _shared(values: Iterable[int | None]) -> int | None:
    return next((value for value, count in Counter(values).most_common(1) if count > 1), None)


def _mean_metrics(contents: list[RecordDict], weighted_by: str) -> MetricRecord:
    """Each metric's mean by examples, over the replies that have it."""
    reported: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
    for content in contents:
        (record,) = content.metric_records.values()
        for name in (name for name in record if name != weighted_by):
            reported[name].append((record[name], record[weighted_by]))
    means = MetricRecord()
    for name, pairs in reported.items():
        values, weights = zip(*pairs, strict=True)
        if len(set(map(np.shape, values))) > 1:
            _LOG.warning("FedFusion leaves out the metric %r, whose lengths differ", name)
        else:
            means[name] = np.average(values, 0, weights).tolist()
    return means


def _passing[Item](items: Iterable[Item], check: Callable[[Item], object]) -> list[Item]:
    passed = []
    for item in items:
        try:
            check(item)
        except InputError as error:
            _LOG.warning("FedFusion leaves out a reply: %s", error)
        else:
            passed.append(item)
    return passed


def _update(reply: Message) -> _Update:
    (record,) = reply.content.array_records.values()
    checksum = 0
    for name in sorted(record):
        checksum = zlib.crc32(record[name].data, checksum)
    return _Update(reply, as_client(f"node {reply.metadata.src_node_id}", record), checksum)


def as_client(label: str, record: ArrayRecord) -> Client:
    specs = {name: Spec(tuple(array.shape), array.dtype) for name, array in record.items()}

    def fetch(names: Collection[str]) -> Iterator[tuple[str, np.ndarray]]:
        for name in names:
            try:
                tensor = record[name].numpy()
            except (EOFError, TypeError, ValueError) as error:
                raise InputError(f"{label}: tensor {name!r} cannot be read ({error}).") from None
            if tensor.shape != specs[name].shape:
                raise InputError(f"{label}: tensor {name!r} does not have its stated shape.")
            yield name, tensor.view(stored_dtype(tensor.dtype))

    return Client(label, specs, fetch)
