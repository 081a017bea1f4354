"""Rényi accounting of the Poisson-sampled Gaussian mechanism, by Google's dp-accounting.

The library gives one round's cost while the program is traced. The rounds add it up in the run's
state, so ε stays true if a run goes on for longer, or with other settings.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedfusion_jax.core.gaussian import MAX_STANDARD_DEVIATIONS
from fedfusion_jax.errors import InputError
from fedfusion_jax.samplers.poisson import OVERFLOW

ORDERS = np.array([*np.arange(20, 110) / 10, *range(11, 64), *np.geomspace(64, 1024, 17).round()])
_TAIL_MARGIN = 40  # standard deviations; the normal distribution's mass beyond is below 1e-349
MIN_NOISE = 2 / (MAX_STANDARD_DEVIATIONS - _TAIL_MARGIN)
"""The smallest noise multiplier with a finite ε.

One client shifts a value by at most `1 / noise` standard deviations. While every noise sample is
within `_TAIL_MARGIN`, the output is therefore one at which the sampler has the Gaussian density,
both with and without that client.
"""
_FAILURE_PROBABILITY = OVERFLOW + 1e-300
"""Per round: the cohort overflows, or one of up to 1e49 noise samples exceeds `_TAIL_MARGIN`."""


class Spending(NamedTuple):
    """Some rounds of the mechanism, which is all that their ε depends on."""

    noise: float
    rate: float  # the chance that a client is drawn
    rounds: int
    secret: bool = True  # whether nobody can draw their noise and cohorts again


def _library() -> Any:
    try:
        import dp_accounting
    except ImportError:
        raise InputError(
            "Differential privacy needs dp-accounting. Install the extra fedfusion-jax[privacy]."
        ) from None
    return dp_accounting


def _accountant() -> Any:
    return _library().rdp.RdpAccountant(ORDERS)


def _event(spendings: Iterable[Spending]) -> Any:
    dp = _library()

    def event(noise: float, rate: float, rounds: int, _: bool) -> Any:
        one = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise))
        return dp.SelfComposedDpEvent(one, rounds)

    return dp.ComposedDpEvent([event(*spending) for spending in spendings])


@functools.cache
def _cost(rate: float, noise: float) -> np.ndarray:
    if rate and noise < MIN_NOISE:
        return np.full(len(ORDERS), np.inf)
    return np.maximum(_accountant().compose(_event([Spending(noise, rate, 1)])).rdp, 0)


def divergences(spendings: Iterable[Spending]) -> np.ndarray:
    """The Rényi divergences at `ORDERS` of all of `spendings` together."""
    costs = (rounds * _cost(rate, noise) for noise, rate, rounds, _ in spendings if rounds)
    return sum(costs, np.zeros(len(ORDERS)))


def after_round(spent: jax.Array, rate: float, noise: float) -> jax.Array:
    """The Rényi divergences at `ORDERS` after one more round, rounded up."""
    return jnp.nextafter(spent + _cost(rate, noise).astype(np.float32), jnp.inf)


def epsilon_of(spent: jax.Array, rounds: jax.Array, delta: float) -> jax.Array:
    """The library's conversion to ε (Canonne, Kamath and Steinke, arXiv 2004.00010), traceable.

    A failed round is not the mechanism accounted for, so `_FAILURE_PROBABILITY` comes out of δ.
    """
    left = jnp.maximum(delta - rounds * _FAILURE_PROBABILITY, 0)
    bounds = spent + np.log1p(-1 / ORDERS) - jnp.log(left * ORDERS) / (ORDERS - 1)
    return jnp.maximum(bounds.min(), 0)


def _rounding(rounds: int) -> float:
    """A bound on the factor by which `after_round` and `epsilon_of` overstate ε."""
    return 1 + (rounds + 16) * float(np.finfo(np.float32).eps)


def total_epsilon(spendings: Iterable[Spending], delta: float) -> float:
    """The ε of all of `spendings` together, which is never below what their rounds report."""
    spendings = list(spendings)
    rounds = sum(spending.rounds for spending in spendings)
    if (left := delta - rounds * _FAILURE_PROBABILITY) <= 0:
        return np.inf
    epsilon, _ = _library().rdp.compute_epsilon(ORDERS, divergences(spendings), left)
    return float(epsilon) * _rounding(rounds * min(len(spendings), 2))


@functools.cache
def noise_for(
    epsilon: float, delta: float, rate: float, rounds: int, earlier: tuple[Spending, ...] = ()
) -> float:
    """The least noise multiplier that keeps `earlier` and `rounds` more within `epsilon`."""
    if (
        earlier
        and (spent := total_epsilon([*earlier, Spending(1, 0, rounds)], delta)) > 0.99 * epsilon
    ):
        raise InputError(
            f"The first model has already spent ε = {spent:.3g}, and epsilon={epsilon:g} is the "
            f"budget for that and this run together. Raise epsilon."
        )
    every = rounds + sum(spending.rounds for spending in earlier)
    return _library().calibrate_dp_mechanism(
        _accountant,
        lambda noise: _event([*earlier, Spending(noise, rate, rounds)]),
        epsilon / _rounding(every * (2 if earlier else 1)),
        delta - every * _FAILURE_PROBABILITY,
        tol=1e-4,
    )
