"""What a server can remember of each client's distribution, from its models alone."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Anatomy, Tree
from fedfusion_jax.fusion import screening
from fedfusion_jax.fusion.domains import Domains, find_domains
from fedfusion_jax.fusion.features import norm_blocks, standardise
from fedfusion_jax.fusion.label_mix import NOISE_SHARE, estimate_label_mix, output_moves
from fedfusion_jax.fusion.settings import FusionSettings
from fedfusion_jax.fusion.sketch import sketch

SETTINGS = FusionSettings(components=8, max_steps=200, resolution=0.8)
WIDTH = 128
"""The length of a client's position."""
RECENT = 128
"""The most clients that the VAE is fitted to."""

_FRESH_SHARE = 0.3
_FEWEST_MEMBERS = 3
_MAX_RARE_PREVALENCE = 2 / 3  # of the share that a class has when all are equally common
_FEWEST_STEPS = 0.3  # of the median; a client that takes fewer looks different for that alone


class Reading(NamedTuple):
    """What one cohort's models show. Arrays have a leading axis over the cohort."""

    steps: jax.Array  # local steps, or any measure in proportion; 0 for an absent client
    mixes: jax.Array  # (cohort, classes); there may be no classes
    blocks: Sequence[jax.Array]  # normalisation features; there may be none
    confidences: jax.Array
    agreements: jax.Array


def read_models(
    models: Tree, start: Tree, anatomy: Anatomy, steps: jax.Array, restraints: jax.Array
) -> Reading:
    """What the normalisation layers and the output layer that `anatomy` names have to show."""
    layers, head = anatomy.norm_layers, anatomy.output_layer
    mixes = jnp.zeros((len(steps), 0))
    confidences = agreements = jnp.zeros(len(steps))
    if head:
        bias, kernel = output_moves(models, start, head)
        mixes = estimate_label_mix(bias, kernel, NOISE_SHARE)
        sent = jnp.reshape(trees.at(start, head[1]), kernel.shape[1:])
        confidences = screening.confidences(bias, kernel, sent, steps > 0)
        if any(layer.statistics for layer in layers):
            inputs = standardise(norm_blocks(models, layers, ("mean", "variance")), steps > 0)
            agreements = screening.agreements(inputs, kernel, mixes, steps > 0)
    blocks = []
    if layers:
        first = norm_blocks(jax.tree.map(lambda x: x[None], start), layers)
        blocks = [
            restraints[:, None] * x for x in optax.tree.sub(norm_blocks(models, layers), first)
        ]
    return Reading(steps, mixes, blocks, confidences, agreements)


def is_due(number: jax.Array | int) -> jax.Array | bool:
    """Whether the VAE is fitted anew in this round: in 1, 2, every fourth to 20, every tenth."""
    return (number <= 2) | ((number <= 20) & (number % 4 == 0)) | (number % 10 == 0)


class Records(NamedTuple):
    """What is remembered of each client; all zero until it has replied."""

    visits: jax.Array  # (clients,) how often it has replied
    mixes: jax.Array  # (clients, classes), from its first reply
    positions: jax.Array  # (clients, WIDTH), a moving average of its normalisation features
    steps: jax.Array  # (clients,)
    confidence: jax.Array  # (clients,) a mean in which its n-th reply has the weight 1/n
    dissent: jax.Array  # (clients,) such a mean of whether it contradicted its lookalikes

    @property
    def covariates(self) -> jax.Array:
        """What moves a position without being a domain."""
        return jnp.concatenate([self.mixes, jnp.log1p(self.steps)[:, None]], 1)

    @property
    def credibility(self) -> jax.Array:
        return screening.credibility(self.confidence) * screening.standing(self.dissent)

    def after(self, reading: Reading) -> "Records":
        """These clients' records once they have replied."""
        visits, positions = self.visits + 1, self.positions
        returning = ((reading.steps > 0) & (self.visits > 0))[:, None]
        if reading.blocks:
            features = standardise(reading.blocks, reading.steps > 0)
            moves = sketch([features], WIDTH) * (WIDTH / features.shape[1]) ** 0.5 - positions
            # Features are relative to their cohort. The clients seen before say where that lies.
            moves -= (returning * moves).sum(0, keepdims=True) / jnp.maximum(returning.sum(), 1)
            positions += jnp.maximum(1 / visits, _FRESH_SHARE)[:, None] * moves
        gain = 1 / (visits * (jnp.log(visits) + 1.5))
        confidence = self.confidence + gain * (reading.confidences - self.confidence)
        # Of two lookalikes that contradict each other, the one that unsettles the model is blamed.
        blamed = (reading.agreements < screening.OPPOSED) & (
            (confidence < 0) | (self.dissent > 0.5)
        )
        dissent = self.dissent + gain * (blamed - self.dissent)
        mixes = jnp.where(returning, self.mixes, reading.mixes)
        return Records(visits, mixes, positions, reading.steps, confidence, dissent)


class Estimates(NamedTuple):
    """Each client's label mix and position, and the domains among those positions."""

    records: Records
    recent: jax.Array  # (≤ RECENT,) the ids that the VAE is fitted to
    domains: Domains

    @classmethod
    def empty(cls, clients: int, classes: int) -> "Estimates":
        widths = ((), (classes,), (WIDTH,), (), (), ())
        return cls(
            Records(*(jnp.zeros((clients, *width), jnp.float32) for width in widths)),
            jnp.arange(min(clients, RECENT), dtype=jnp.int32),
            Domains.single(classes + 1, WIDTH, SETTINGS.components),
        )

    def of(self, ids: jax.Array) -> Records:
        return trees.take(self.records, ids)

    def allocations(self, ids: jax.Array) -> jax.Array:
        """`(ids, components)`: each client's domain; zero for one that has never replied."""
        own = self.of(ids)
        return (own.visits[:, None] > 0) * self.domains.allocate(own.positions, own.covariates)

    def has_rare_classes(self, ids: jax.Array) -> jax.Array:
        """Return whether each client's classes are rare among the recent clients' examples."""
        others = self.of(self.recent)
        class_shares = others.steps @ others.mixes / jnp.maximum(others.steps.sum(), 1e-30)
        prevalence = self.of(ids).mixes @ class_shares * len(class_shares)
        return (prevalence > 0) & (prevalence < _MAX_RARE_PREVALENCE)

    def _comparable(self, ids: jax.Array) -> jax.Array:
        """Whether each client's position says something about its domain."""
        own, others = self.of(ids), self.of(self.recent)
        usual = screening.median(others.steps, others.visits > 0)
        return (own.steps >= _FEWEST_STEPS * usual) & (own.credibility > 0.5)

    def offsets(self, ids: jax.Array) -> jax.Array:
        """`(ids, classes + components)`: each client's labels and domain, less the target's.

        The target has all classes equally, and the domains by FedFusion's π. A client that has
        never replied, or is not credible, is taken for the mean of the recent ones.
        """

        def known(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
            own = self.of(ids)
            labels = own.mixes - 1 / max(own.mixes.shape[1], 1)
            domains = self.allocations(ids) - self.domains.weights[None]
            both = jnp.concatenate([labels, self._comparable(ids)[:, None] * domains], 1)
            return both, ((own.visits > 0) * own.credibility)[:, None]

        (others, weights), (own, trust) = known(self.recent), known(ids)
        typical = (weights * others).sum(0, keepdims=True) / jnp.maximum(weights.sum(), 1)
        return trust * own + (1 - trust) * typical

    def after(self, ids: jax.Array, reading: Reading) -> "Estimates":
        """The estimates once `ids` have replied. A reading that is not finite changes nothing."""
        new = optax.tree.cast(self.of(ids).after(reading), jnp.float32)
        usable = (reading.steps > 0) & jax.vmap(trees.all_finite)(new)
        rows = jnp.where(usable, ids, len(self.records.visits))
        slots = jnp.where(usable, ids % RECENT, RECENT)
        freed = self.recent.at[slots].set(-1, mode="drop")
        return self._replace(
            records=jax.tree.map(
                lambda x, own: x.at[rows].set(own, mode="drop"), self.records, new
            ),
            recent=freed.at[slots].max(ids.astype(jnp.int32), mode="drop"),
        )

    def refitted(self, key: jax.Array) -> Domains:
        """The domains from a new fit of the VAE, or the old ones if that is not finite."""
        own, present = self.of(self.recent), self._comparable(self.recent)
        new = find_domains(key, own.positions, own.covariates, present, SETTINGS, _FEWEST_MEMBERS)
        new = optax.tree.cast(new, jnp.float32)
        return trees.select(trees.all_finite(new), new, self.domains)
