"""The two posteriors that distrax lacks."""

from typing import Any

import jax
import jax.numpy as jnp

from fedfusion_jax.fusion.distrax_import import distrax

_EDGE = 1e-6
_TINY = 1e-12


def _digamma(x: jax.Array) -> jax.Array:
    """ψ(x) for x ≥ 1, within 1e-6, by recurrence and the asymptotic series.

    The derivative of JAX's own takes longer to compile than the rest of the VAE.
    """
    far = x + 4
    series = jnp.log(far) - 1 / (2 * far) - 1 / (12 * far**2) + 1 / (120 * far**4)
    return series - 1 / x - 1 / (x + 1) - 1 / (x + 2) - 1 / (x + 3)


class Kumaraswamy(distrax.Distribution):
    """The density a·b·x^(a−1)·(1 − x^a)^(b−1) on (0, 1).

    It resembles a Beta distribution, and is sampled hundreds of times faster by inverting its CDF.
    """

    def __init__(self, a: jax.Array, b: jax.Array) -> None:
        super().__init__()
        self.a, self.b = jnp.broadcast_arrays(a, b)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.a.shape

    def _sample_n(self, key: Any, n: int) -> jax.Array:
        uniform = jax.random.uniform(key, (n, *self.a.shape), self.a.dtype, _EDGE, 1 - _EDGE)
        power = 1 - jnp.exp(jnp.log(uniform) / self.b[None])
        return jnp.exp(jnp.log(jnp.maximum(power, _TINY)) / self.a[None])

    def log_prob(self, value: Any) -> jax.Array:
        a, b, x = jnp.broadcast_arrays(self.a, self.b, value)
        return jnp.log(a * b) + (a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-(x**a))

    def kl_to_stick_prior(self, prior: distrax.Beta) -> jax.Array:
        """KL(self ‖ Beta(α, 1)), which is exact since the prior's second parameter is 1.

        See Nalisnick and Smyth, "Stick-Breaking Variational Autoencoders", ICLR 2017.
        """
        a, b = self.a, self.b
        mean_log = -(jnp.euler_gamma + _digamma(b + 1)) / a
        return (a - prior.alpha) * mean_log + jnp.log(a * b / prior.alpha) - (b - 1) / b


def relaxed_bernoulli_logit(logits: jax.Array, temperature: float) -> distrax.Logistic:
    """The distribution whose sigmoid is a relaxed Bernoulli; logits keep the gates' logs finite."""
    return distrax.Logistic(logits / temperature, jnp.full_like(logits, 1 / temperature))
