"""Simulated attackers in a round. No stage is told who they are."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.core import trees
from fedfusion_jax.core.federation import FederatedData
from fedfusion_jax.core.types import Report, Tree, Variables
from fedfusion_jax.errors import InputError
from fedfusion_jax.round.shuffle import shuffled
from fedfusion_jax.round.stages import Memory
from fedfusion_jax.round.views import Cohort
from fedfusion_jax.tasks import require_classes

_NO_ROUND = 2**32 - 1  # folded into the run's key, as no round's number is


class Attack(NamedTuple):
    """What some of the clients do in place of honest work. The seed picks them."""

    attackers: int
    relabel: Callable[[jax.Array, int, jax.Array], jax.Array] | None = None
    """`(labels, classes, key) -> labels` that they train on. The key is the same in every round."""
    forge: Callable[[Tree, jax.Array], Tree] | None = None
    """`(update, key) -> update` of one attacker's parameters, before the uplink."""
    collude: Callable[[Cohort, jax.Array], Variables] | None = None
    """`(cohort, key) -> model` that they all return, or some of its collections.

    Only the honest clients are present in this cohort. The key is the same in every round.
    """
    memory: Memory | None = None
    """What colluding attackers remember of the honest clients."""


class Attackers(NamedTuple):
    """The attackers of one run. Without an attack, each method changes nothing."""

    attack: Attack
    ids: jax.Array
    key: jax.Array

    @classmethod
    def of(cls, attack: Attack | None, key: jax.Array, clients: int) -> "Attackers":
        """Those of the run whose `State.key` is `key`. A larger number adds to a smaller one's."""
        attack = attack or Attack(0)
        if attack.attackers >= clients:
            raise InputError(
                f"attackers is {attack.attackers}, but there are only {clients} clients, and one "
                f"must be honest. Lower it."
            )
        choice, key = jax.random.split(jax.random.fold_in(key, _NO_ROUND))
        seed = jax.random.bits(choice, dtype=jnp.uint32)
        return cls(attack, jnp.sort(shuffled(seed, jnp.arange(attack.attackers), clients)), key)

    def poisoned(self, data: FederatedData) -> FederatedData:
        """`data` with the training labels that the attackers use."""
        if not self.attack.relabel:
            return data
        require_classes(data.task, "An attack on labels", "Choose another, such as sign-flip")
        owners, labels = data.train.owners, data.train.y
        attacking = jnp.zeros(data.clients + 1, bool).at[self.ids].set(True)[owners]
        labels = jnp.where(attacking, self.attack.relabel(labels, data.classes, self.key), labels)
        return data.replace(
            train=data.train.replace(y=labels),
            label_counts=jnp.zeros_like(data.label_counts).at[owners, labels].add(1, mode="drop"),
        )

    def forged(self, client: jax.Array, model: Variables, start: Tree, key: jax.Array) -> Variables:
        """What `client` passes off as the `model` that it trained from the parameters `start`."""
        if not (forge := self.attack.forge):
            return model

        def forged(params: Tree) -> Tree:
            return optax.apply_updates(start, forge(optax.tree.sub(params, start), key))

        params = jax.lax.cond((self.ids == client).any(), forged, lambda own: own, model["params"])
        return {**model, "params": params}

    def colluded(self, cohort: Cohort, offsets: Tree, state: Tree) -> tuple[Cohort, Tree]:
        """`cohort` once the attackers have seen the others' models, and their memory's state.

        Clients that were sent models of their own, which differ from `cohort.start` by `offsets`,
        are compared by their updates.
        """
        assert self.attack.collude
        attacking = jnp.isin(cohort.ids, self.ids) & cohort.present
        seen = optax.tree.sub(cohort.models, offsets) if offsets else cohort.models
        honest = dataclasses.replace(cohort, sizes=cohort.sizes * ~attacking, models=seen)
        if memory := self.attack.memory:
            state = memory.update(honest, state, self.key)[1]
            honest = dataclasses.replace(honest, remembered={memory.name: state})
        joint = self.attack.collude(honest, self.key)
        attacking &= honest.present.any() & trees.all_finite(joint)
        own = {name: seen[name] for name in joint}
        new = optax.tree.cast_like(jax.vmap(trees.select, (0, None, 0))(attacking, joint, own), own)
        lengths = jax.vmap(trees.distance, (0, None))(
            (seen | new)["params"], cohort.start["params"]
        )
        models = optax.tree.add(seen | new, offsets) if offsets else seen | new
        return dataclasses.replace(
            cohort,
            models=models,
            lengths=lengths,
            average=lambda weights: trees.weighted_sum(weights, models["params"]),
        ), state

    def report(self, ids: jax.Array, weights: jax.Array) -> Report:
        """Who attacks, and the weight that the aggregator gave to those among `ids`."""
        if not self.attack.attackers:
            return {}
        return {
            "attackers": self.ids,
            "attackers_weight": weights.sum(where=jnp.isin(ids, self.ids)),
        }
