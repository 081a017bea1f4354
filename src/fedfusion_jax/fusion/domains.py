"""Domains: the components that the VAE finds in what clients' labels do not explain."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedfusion_jax.fusion.features import principal_coordinates, standardise
from fedfusion_jax.fusion.settings import FusionSettings
from fedfusion_jax.fusion.weights import component_weights, merge_duplicates

_RIDGE = 0.05
_REFINEMENTS = 4
_SMALLEST_SCATTER = 0.4  # as a share of the variance of all positions


class Domains(NamedTuple):
    """All that is needed to place any client, whether or not the fit saw it."""

    effects: jax.Array  # (covariates, width): how labels and step counts move a position
    centres: jax.Array  # (components, width), of positions less those effects
    weights: jax.Array  # (components,) π; 0 for a component that is not in use

    @classmethod
    def single(cls, covariates: int, width: int, components: int) -> "Domains":
        """One domain that holds everybody."""
        weights = jax.nn.one_hot(0, components, dtype=jnp.float32)
        effects, centres = (jnp.zeros((n, width), jnp.float32) for n in (covariates, components))
        return cls(effects, centres, weights)

    def allocate(self, positions: jax.Array, covariates: jax.Array) -> jax.Array:
        """`(clients, components)`: 1 for each client's nearest domain."""
        rest = positions - covariates @ self.effects
        distances = jnp.square(self.centres).sum(1)[None] - 2 * rest @ self.centres.T
        nearest = jnp.where(self.weights[None] > 0, distances, jnp.inf).argmin(1)
        return jax.nn.one_hot(nearest, len(self.weights), dtype=jnp.float32)


def _within(values: jax.Array, members: jax.Array) -> jax.Array:
    """Each row of `values` less the mean of its component; zero for a row without one."""
    means = members.T @ values / jnp.maximum(members.sum(0), 1e-9)[:, None]
    return members.sum(1, keepdims=True) * (values - members @ means)


def _effects(positions: jax.Array, covariates: jax.Array, members: jax.Array) -> jax.Array:
    """Ridge regression on the differences within each component of `members`."""
    x, y = _within(covariates, members), _within(positions, members)
    if len(x) < x.shape[1]:  # more classes than clients: the same answer from a smaller system
        return x.T @ jnp.linalg.solve(x @ x.T + _RIDGE * jnp.eye(len(x)), y)
    return jnp.linalg.solve(x.T @ x + _RIDGE * jnp.eye(x.shape[1]), x.T @ y)


def find_domains(
    key: jax.Array,
    positions: jax.Array,
    covariates: jax.Array,
    present: jax.Array,
    settings: FusionSettings,
    fewest: int,
) -> Domains:
    """The domains among the `present` rows of `positions`, `(clients, width)`.

    What the `covariates` explain is taken out, and the VAE is fitted to the rest. Its components
    merge unless they lie further apart than their members scatter, and by enough to matter beside
    the labels. One with under `fewest` members is dissolved.
    """
    from fedfusion_jax.fusion.vae import fit  # distrax takes seconds to import

    rows, everyone = present[:, None], present[:, None].astype(jnp.float32)

    def centred(values: jax.Array) -> jax.Array:
        return jnp.where(rows, values - values.mean(0, keepdims=True, where=rows), 0)

    def domains_of(members: jax.Array, effects: jax.Array) -> Domains:
        held = members.sum(0)
        members *= (held >= jnp.minimum(fewest - 0.5, held.max()))[None]
        centres = members.T @ (positions - covariates @ effects) / jnp.maximum(held, 1e-9)[:, None]
        return Domains(effects, centres, component_weights(members, present))

    def refine(_: jax.Array, domains: Domains) -> Domains:
        members = everyone * domains.allocate(positions, covariates)
        effects = _effects(positions, covariates, members)
        rest = centred(positions - covariates @ effects)
        freedom = jnp.maximum(present.sum() - (members.sum(0) > 0).sum(), 1)
        scatter = jnp.square(_within(rest, members)).sum() / freedom
        rest /= jnp.sqrt(jnp.maximum(scatter, _SMALLEST_SCATTER * variance))
        return domains_of(merge_duplicates(members, rest, settings.resolution), effects)

    with jax.default_matmul_precision("highest"):
        effects = _effects(positions, covariates, everyone)
        variance = jnp.square(centred(positions)).sum() / present.sum() + 1e-12
        features = principal_coordinates(standardise([positions - covariates @ effects], present))
        allocations = fit(key, features, present, settings).allocations
        members = everyone * jax.nn.one_hot(allocations.argmax(1), settings.components)
        return jax.lax.fori_loop(0, _REFINEMENTS, refine, domains_of(members, effects))
