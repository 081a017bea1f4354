"""fedfusion-personal's way to find clusters: the components of the VAE."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Setup, Tree, Variables
from fedfusion_jax.fusion.components import alike, succession
from fedfusion_jax.fusion.domains import Domains, find_domains
from fedfusion_jax.fusion.estimates import RECENT, SETTINGS, WIDTH, is_due
from fedfusion_jax.fusion.sketch import sketch
from fedfusion_jax.round import traffic
from fedfusion_jax.round.local import Hooks, Local
from fedfusion_jax.round.stages import Client
from fedfusion_jax.round.views import Cohort
from fedfusion_jax.servers.clusters import Assigner, Assignment, Choice

_PROBE_STEPS, _SETTLED_ROUND = 12, 5
_PROBE = Client(hooks=Hooks(update=lambda u, local: optax.tree.scale(local.step < _PROBE_STEPS, u)))
_STILL = Client(hooks=Hooks(update=lambda u, local: optax.tree.zeros_like(u)))


class Position(NamedTuple):
    """Two sketches of length 1, or zero. Each is (WIDTH,), or (clients, WIDTH) for several."""

    direction: jax.Array  # in which a client moves the first model
    inputs: jax.Array  # its mean in that model's first BatchNorm, which no label affects

    @classmethod
    def unknown(cls, clients: int) -> "Position":
        return cls(*(jnp.zeros((clients, WIDTH), jnp.float32) for _ in cls._fields))

    def with_rows(self, rows: jax.Array, new: "Position") -> "Position":
        return jax.tree.map(lambda x, own: x.at[rows].set(own, mode="drop"), self, new)


class Components(NamedTuple):
    first: Variables  # the model that every client is placed from
    known: Position  # every client's
    positions: Position  # of the clients that the VAE is fitted to, at most RECENT
    stale: jax.Array  # () bool: the positions have changed since the last fit
    domains: Domains

    def cluster_of(self, directions: jax.Array) -> jax.Array:
        """Each client's nearest component. One without a position gets the largest."""
        found = self.domains.allocate(directions, jnp.zeros((len(directions), 1))).argmax(1)
        return jnp.where(directions.any(1), found, self.domains.weights.argmax())

    def members(self) -> jax.Array:
        """`(positions, components)`: 1 for each remembered position's own."""
        directions, count = self.positions.direction, len(self.domains.weights)
        members = jax.nn.one_hot(self.cluster_of(directions), count, dtype=jnp.float32)
        return directions.any(1, keepdims=True) * members

    def refitted(self, key: jax.Array) -> tuple[Domains, jax.Array]:
        """A new fit, and for each component the old one that most of its clients were in."""
        directions = self.positions.direction
        placed, nothing = directions.any(1), jnp.zeros((len(directions), 1))
        settings = dataclasses.replace(SETTINGS, components=len(self.domains.weights))
        found = find_domains(key, directions, nothing, placed, settings, fewest=2)
        found = optax.tree.cast(found, jnp.float32)
        found = trees.select(self.stale & trees.all_finite(found), found, self.domains)
        overlap = self._replace(domains=found).members().T @ self.members()
        heirs = succession(overlap, self.domains.weights > 0)
        domains = found._replace(centres=found.centres[heirs], weights=found.weights[heirs])
        return domains, overlap[heirs].argmax(1)


def _way(start: Tree, end: Tree) -> jax.Array:
    """A sketch of length 1, or zero if nothing moved."""
    (way,) = sketch([move[None] for move in jax.tree.leaves(optax.tree.sub(end, start))], WIDTH)
    return way / jnp.maximum(jnp.linalg.norm(way), 1e-30)


def _choose(models: Variables, state: Components, local: Local) -> Choice:
    known, first = trees.take(state.known, local.id), state.first
    new = ~known.direction.any()
    passes = -(-_PROBE_STEPS * local.trainer.recipe.epochs // jnp.maximum(local.steps, 1))
    moved = local.train(first, _PROBE, jnp.where(new, passes, 0)).model
    found = known._replace(direction=_way(first["params"], moved["params"]))
    if means := [layer.mean for layer in local.anatomy.norm_layers if layer.mean]:
        seen = local.train(first, _STILL, jnp.where(new, 1, 0)).model
        found = found._replace(inputs=_way(trees.at(first, means[0]), trees.at(seen, means[0])))
    own = trees.select(new, found, known)
    down, up = traffic.model_bytes(first, local.anatomy), trees.size_in_bytes(own)
    report = {traffic.DOWN: new * down, traffic.UP: new * up}
    return Choice(state.cluster_of(own.direction[None])[0], own, report)


def _update(cohort: Cohort, old: Components, key: jax.Array) -> tuple[Assignment, Components]:
    # Only an empty row is filled, so that the components settle however many clients there are.
    own, rows, count = cohort.notes.note, cohort.ids % RECENT, len(old.domains.weights)
    arrivals = cohort.present & ~old.positions.direction[rows].any(1)
    new = old._replace(
        known=old.known.with_rows(jnp.where(cohort.present, cohort.ids, cohort.population), own),
        positions=old.positions.with_rows(jnp.where(arrivals, rows, RECENT), own),
        stale=old.stale | arrivals.any(),
    )
    due, kept = is_due(cohort.round), (old.domains, jnp.arange(count))
    domains, parents = jax.lax.cond(due, new.refitted, lambda key: kept, key)
    new = new._replace(domains=domains, stale=new.stale & ~due)
    kin = alike(new.positions.inputs, new.members()) if cohort.anatomy.output_layer else None
    report = {"component_weights": domains.weights, "domains": jnp.count_nonzero(domains.weights)}
    clusters = new.cluster_of(own.direction)
    return Assignment(clusters, domains.weights.argmax(), parents, kin, report), new


def vae_components(components: int = SETTINGS.components) -> Assigner:
    """For `by_cluster`: the VAE finds at most so many `components` among the clients' positions.

    A new client first takes 12 steps from the run's first model. Its position is a sketch of their
    direction, so all positions compare, whenever a client came and however many examples it has.
    It also passes its examples through that model unchanged, to sketch its inputs. Components whose
    inputs are alike differ only in their labels, so they train all but the output layer together.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "groups:4,1", examples_per_client=40)
    >>> server = ff.servers.by_cluster(ff.servers.vae_components(4))
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), server=server)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm))(state, data)
    >>> info.component_weights.shape
    (4,)
    """
    dataclasses.replace(SETTINGS, components=components)  # checks it

    def init(setup: Setup) -> Components:
        return Components(
            jax.tree.map(jnp.copy, setup.variables),
            Position.unknown(setup.clients),
            Position.unknown(min(setup.clients, RECENT)),
            jnp.array(False),
            Domains.single(1, WIDTH, components),
        )

    discloses = "sketches of each client's first gradient steps and of its mean input features"
    return Assigner(components, init, _choose, _update, settled=_SETTLED_ROUND, discloses=discloses)
