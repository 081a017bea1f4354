"""Lines 5 to 11 of Algorithm 1: the VAE that explains clients as mixtures of components."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax.flatten_util import ravel_pytree

from fedfusion_jax.core.hashing import quick_key
from fedfusion_jax.core.types import Tree
from fedfusion_jax.fusion.distrax_import import distrax
from fedfusion_jax.fusion.distributions import Kumaraswamy, relaxed_bernoulli_logit
from fedfusion_jax.fusion.features import AXES, Coordinates
from fedfusion_jax.fusion.settings import FusionSettings

HIDDEN = 64
LATENT = 16
STICK_CONCENTRATION = 5.0
TEMPERATURE = 0.5
LIKELIHOOD_WEIGHT = 512
"""The likelihood is the mean over features times this, whatever the model's width."""
LEARNING_RATE = 0.01
WINDOW = 25
"""The ELBO is averaged over so many steps before it is compared."""

_NOISE_FLOOR = 0.05
_UNIFORM = nn.initializers.lecun_uniform()


class Posterior(NamedTuple):
    """Line 6. The first three are `(clients · components,)`, the last `(components, LATENT)`.

    They are flat because a CPU vectorises along the last axis, and there are few components.
    """

    stick: Kumaraswamy  # λ, with parameters ζ and κ
    gate: distrax.Bernoulli  # c
    raw_allocation: distrax.Normal  # u, with parameters ν and ς
    component: distrax.Normal  # z̃, with parameters ν′ and ς′


def _reshaped(values: jax.Array, *row: int) -> jax.Array:
    """Flat, or in rows. The barrier keeps XLA from moving the reshape past the arithmetic."""
    return jax.lax.optimization_barrier(values.ravel()).reshape(-1, *row)


def allocate(raw_allocation: jax.Array, gate_logit: jax.Array, components: int) -> jax.Array:
    """a = b·c, where b = exp(2u) / Σ c·exp(2u): each client's row sums to 1."""
    return jax.nn.softmax(
        _reshaped(2 * raw_allocation + jax.nn.log_sigmoid(gate_logit), components)
    )


def gate_prior(stick: jax.Array, components: int) -> distrax.Bernoulli:
    """Gate m is open with probability ∏_{j ≤ m} λ_j."""
    log_stick = jnp.log(jnp.clip(stick, 1e-6, 1 - 1e-6))
    log_open = (log_stick.reshape(-1, components) @ jnp.triu(jnp.ones((components,) * 2))).ravel()
    return distrax.Bernoulli(logits=log_open - jnp.log(1 - jnp.exp(log_open)))


def divergences(posterior: Posterior, stick: jax.Array) -> dict[str, jax.Array]:
    """Each variable's KL from its prior, elementwise; the gate's is for the sampled `stick`."""

    def from_standard(normal: distrax.Normal) -> jax.Array:
        return jnp.asarray(normal.kl_divergence(distrax.Normal(0.0, 1.0)))

    gate = gate_prior(stick, posterior.component.batch_shape[0])
    return {
        "stick": posterior.stick.kl_to_stick_prior(distrax.Beta(STICK_CONCENTRATION, 1.0)),
        "gate": jnp.asarray(posterior.gate.kl_divergence(gate)),
        "raw_allocation": from_standard(posterior.raw_allocation),
        "component": from_standard(posterior.component),
    }


class VAE(nn.Module):
    """An encoder with one tanh layer, components that all clients share, and a linear decoder."""

    components: int

    def setup(self) -> None:
        shape = (self.components, LATENT)
        self.hidden = nn.Dense(HIDDEN, kernel_init=_UNIFORM)
        self.heads = nn.Dense(5 * self.components, kernel_init=_UNIFORM)
        self.component_mean = self.param("component_mean", nn.initializers.normal(1.0), shape)
        self.component_spread = self.param("component_spread", nn.initializers.constant(-2), shape)
        self.decoder = nn.Dense(AXES, kernel_init=nn.initializers.normal(0.03))
        self.noise = self.param("noise", nn.initializers.zeros, ())

    def encode(self, features: Coordinates) -> Posterior:
        """Line 6."""
        heads = self.heads(jnp.tanh(self.hidden(features.leading)))
        a, b, gate, mean, spread = map(_reshaped, jnp.split(heads, 5, axis=1))
        return Posterior(
            Kumaraswamy(jax.nn.squareplus(a + STICK_CONCENTRATION), jax.nn.squareplus(b)),
            distrax.Bernoulli(logits=gate),
            distrax.Normal(mean, jax.nn.squareplus(spread - 3)),
            distrax.Normal(self.component_mean, jnp.exp(self.component_spread)),
        )

    def log_likelihood(self, latent: jax.Array, features: Coordinates) -> jax.Array:
        """Line 10: decode z_k, and score d_k under a Gaussian with one learned scale."""
        decoded = self.decoder(latent) / AXES**0.5
        error = jnp.square(decoded - features.leading).sum(1) + features.remainder
        scale = jnp.exp(self.noise) + _NOISE_FLOOR
        peak = distrax.Normal(0.0, scale).log_prob(0.0)
        return LIKELIHOOD_WEIGHT * (peak - error / (2 * scale**2))

    def __call__(self, features: Coordinates, present: jax.Array, key: jax.Array) -> jax.Array:
        """A one-sample estimate of the ELBO, per client."""
        posterior = self.encode(features)
        stick_key, gate_key, raw_key, component_key = jax.random.split(key, 4)
        # Line 7.
        stick = jnp.asarray(posterior.stick.sample(seed=stick_key))
        relaxed = relaxed_bernoulli_logit(jnp.asarray(posterior.gate.logits), TEMPERATURE)
        raw = jnp.asarray(posterior.raw_allocation.sample(seed=raw_key))
        allocation = allocate(raw, jnp.asarray(relaxed.sample(seed=gate_key)), self.components)
        # Lines 8 and 9.
        latent = allocation @ posterior.component.sample(seed=component_key)
        kl = divergences(posterior, stick)
        own = _reshaped(kl["stick"] + kl["gate"] + kl["raw_allocation"], self.components).sum(1)
        each = self.log_likelihood(latent, features) - own
        total = jnp.where(present, each, 0).sum() - kl["component"].sum()
        return total / jnp.maximum(present.sum(), 1)

    def allocations(self, features: Coordinates) -> jax.Array:
        """a at the posterior's centre: the median of every variable."""
        posterior = self.encode(features)
        gate_logit = jnp.asarray(posterior.gate.logits) / TEMPERATURE
        return allocate(jnp.asarray(posterior.raw_allocation.loc), gate_logit, self.components)


class Fit(NamedTuple):
    allocations: jax.Array  # (clients, components)
    elbo: jax.Array  # () per client, averaged over the last window
    steps: jax.Array  # ()


def fit(key: jax.Array, features: Coordinates, present: jax.Array, settings: FusionSettings) -> Fit:
    """Lines 5 and 11: maximise the ELBO from a fresh start until it levels off."""
    chex.assert_shape(features.leading, (len(present), AXES))
    vae = VAE(settings.components)
    init_key, noise_key = jax.random.split(quick_key(key))
    optimizer = optax.adam(LEARNING_RATE)

    def loss(params: jax.Array, number: jax.Array) -> jax.Array:
        elbo = vae.apply(unravel(params), features, present, jax.random.fold_in(noise_key, number))
        return -jnp.asarray(elbo)

    def step(number: jax.Array, carry: Tree) -> Tree:
        params, state, total = carry
        value, grads = jax.value_and_grad(loss)(params, number)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, total - value

    def window(carry: Tree) -> Tree:
        params, state, done, elbo, _ = carry
        until = jnp.minimum(done + WINDOW, settings.max_steps)
        params, state, total = jax.lax.fori_loop(done, until, step, (params, state, 0.0))
        smoothed = total / (until - done)
        return params, state, until, smoothed, smoothed - elbo

    def improving(carry: Tree) -> jax.Array:
        _, _, done, _, gain = carry
        return (done < settings.max_steps) & (gain > settings.tolerance)

    # distrax and Flax broadcast ranks inside; full precision keeps accelerators near the CPU.
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        params, unravel = ravel_pytree(vae.init(init_key, features, present, noise_key))
        start = (params, optimizer.init(params), 0, -jnp.inf, jnp.inf)
        params, _, steps, elbo, _ = jax.lax.while_loop(improving, window, start)
        allocations = jnp.asarray(vae.apply(unravel(params), features, method=VAE.allocations))
    return Fit(allocations, jnp.asarray(elbo), jnp.asarray(steps))
