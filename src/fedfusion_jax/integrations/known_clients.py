"""The memory, sampler and weights of fedfusion-auto, for clients outside the simulator."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedfusion_jax import samplers
from fedfusion_jax.aggregators.distribution_weights import STIFFNESS
from fedfusion_jax.aggregators.estimates import NAME
from fedfusion_jax.core.types import Anatomy, Setup, Tree
from fedfusion_jax.errors import InputError
from fedfusion_jax.fusion import FusionSettings, screening
from fedfusion_jax.fusion.balancing import even_weights
from fedfusion_jax.fusion.estimates import Estimates, is_due, read_models
from fedfusion_jax.integrations.clients import Client
from fedfusion_jax.integrations.conventions import LayerChoice, find_norm_layers, find_output_layer
from fedfusion_jax.integrations.weighing import Diagnostics, bucket
from fedfusion_jax.round.views import Population

_SAMPLER = samplers.balanced()
_refitted = jax.jit(Estimates.refitted)
_weights = jax.jit(even_weights)


class NodeEstimate(NamedTuple):
    """What is remembered of one client."""

    replies: int
    label_mix: np.ndarray  # (classes,)
    domain: int  # its number holds until the VAE's next fit
    credibility: float  # from 0 to 1; at 0 it is not sought, and gets at most its share


@functools.partial(jax.jit, static_argnames="count")
def _choose(
    estimates: Estimates, state: Tree, online: jax.Array, number: int, key: jax.Array, count: int
) -> tuple[jax.Array, Tree]:
    remembered = {NAME: estimates}
    population = Population(online, online, count, jnp.asarray(number), remembered, jnp.zeros_like)
    selection, state = _SAMPLER.update(population, state, key)
    return selection.ids, state


@functools.partial(jax.jit, static_argnames="anatomy")
def _after(estimates: Estimates, ids: jax.Array, *read: Tree, anatomy: Anatomy) -> Estimates:
    models, start, sizes, restraints = read
    return estimates.after(ids, read_models(models, start, anatomy, sizes, restraints))


def _enlarged(old: Tree, new: Tree) -> Tree:
    """`new`, beginning with the values of `old`."""
    return jax.tree.map(lambda a, b: b.at[tuple(map(slice, a.shape))].set(a), old, new)


def _distance(client: Client, start: Client, statistics: set[str]) -> float:
    """The length of a client's update, without running statistics, counters and masks."""
    total = 0.0
    for name, tensor in client.read([n for n in client.specs if n not in statistics], masks=True):
        if jnp.issubdtype(tensor.dtype, jnp.inexact):
            ((_, sent),) = start.fetch([name])
            moved = tensor != sent
            total += np.square(tensor[moved].astype(float) - sent[moved].astype(float)).sum()
    return total**0.5


class KnownClients:
    """Estimates for clients that come and go. The arrays grow by doubling, so few sizes compile."""

    def __init__(self) -> None:
        self._rows: dict[int, int] = {}
        self._estimates = Estimates.empty(bucket(1), 0)
        self._loads = _SAMPLER.init(Setup({}, Anatomy(), bucket(1)))

    def _enrol(self, nodes: Sequence[int], classes: int = 0) -> list[int]:
        rows = [self._rows.setdefault(node, len(self._rows)) for node in nodes]
        old, room = self._estimates, bucket(len(self._rows) + 1)
        held = old.records.mixes.shape
        if held != (shape := (room, max(classes, held[1]))):
            self._estimates = _enlarged(old, Estimates.empty(*shape))
            self._loads = _enlarged(self._loads, _SAMPLER.init(Setup({}, Anatomy(), room)))
        return rows

    def choose(self, nodes: Sequence[int], count: int, number: int, key: jax.Array) -> list[int]:
        """`count` of the `nodes` that are online in round `number`."""
        rows = self._enrol(nodes)
        online = np.isin(range(len(self._estimates.records.visits)), rows)
        ids, self._loads = _choose(self._estimates, self._loads, online, number, key, count)
        names = list(self._rows)
        return [names[row] for row in ids.tolist() if row < len(names)]

    def weigh(
        self,
        replies: Mapping[int, tuple[Client, float]],
        start: Client,
        number: int,
        key: jax.Array,
        norm_layers: Sequence[LayerChoice] | None,
        output_layer: Sequence[str] | None,
    ) -> Diagnostics:
        """Take note of each node's model and example count, and weigh them."""
        clients, examples = zip(*replies.values(), strict=True)
        specs, count = clients[0].specs, len(clients)
        if unsent := [name for name in specs if start.specs.get(name) != specs[name]]:
            raise InputError(f"The replies hold {unsent[0]!r}, unlike the model that was sent.")
        layers, head = find_norm_layers(specs, norm_layers), find_output_layer(specs, output_layer)
        anatomy = Anatomy(layers, ((head[0],), (head[1],)) if head else None)

        def read(client: Client) -> dict[str, np.ndarray]:
            names = [*head, *(path[0] for layer in layers for path in layer.paths)]
            tensors = {name: tensor.astype(np.float32) for name, tensor in client.read(names)}
            if head and head[1].endswith("weight"):  # PyTorch's is (outputs, inputs)
                tensors[head[1]] = tensors[head[1]].T
            return tensors

        sent, spare = read(start), bucket(count) - count
        models = jax.tree.map(lambda *rows: np.stack(rows), *map(read, clients), *[sent] * spare)
        statistics = {path[0] for layer in layers for path in layer.statistics}
        moved = [_distance(client, start, statistics) for client in clients]
        sizes, lengths = jnp.pad(jnp.array([examples, moved], "f"), ((0, 0), (0, spare)))
        restraints = screening.restraints(lengths, sizes)
        rows = self._enrol(list(replies), max(len(sent[head[0]]), 2) if head else 0)
        ids = jnp.pad(jnp.array(rows), (0, spare))

        new = _after(self._estimates, ids, models, sent, sizes, restraints, anatomy=anatomy)
        if is_due(number):
            new = new._replace(domains=_refitted(new, key))
        self._estimates, boost = new, FusionSettings.max_boost
        found = _weights(new, ids, sizes / sizes.sum(), restraints**2, STIFFNESS, boost)
        weights = np.array(found[:count], float)
        return Diagnostics(
            weights / weights.sum(),
            np.array(examples, float),
            np.array(new.allocations(ids)[:count]),
            np.array(new.domains.weights),
            elbo=np.nan,
            vae_steps=0,
            fallback=False,
            norm_layers=anatomy.norm_layers,
        )

    def estimates(self) -> dict[int, NodeEstimate]:
        """Those of each node that has replied."""
        records = self._estimates.records
        domains = self._estimates.allocations(jnp.arange(len(records.visits))).argmax(1)
        columns = jax.device_get((records.visits, records.mixes, domains, records.credibility))
        return {
            node: NodeEstimate(int(replies), mix, int(domain), float(credibility))
            for node, replies, mix, domain, credibility in zip(self._rows, *columns, strict=False)
            if replies
        }
