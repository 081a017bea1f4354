import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from fedfusion_jax.fusion import vae
from fedfusion_jax.fusion.distributions import Kumaraswamy, _digamma, relaxed_bernoulli_logit
from tests.support import KEY, assert_close

DRAWS = 200_000
A, B = np.array([0.8, 2.0, 6.0], "f"), np.array([1.5, 0.7, 3.0], "f")
LOGITS, STICK = np.array([-2.0, 0.3, 4.0], "f"), np.array([0.9, 0.5, 0.7], "f")


@pytest.fixture(autouse=True)
def broadcasting():
    with jax.numpy_rank_promotion("allow"):  # distrax relies on it
        yield


@pytest.mark.parametrize("name", vae.Posterior._fields)
def test_each_kl_matches_a_monte_carlo_estimate(name):
    posterior = vae.Posterior(
        Kumaraswamy(A, B),
        distrax.Bernoulli(logits=LOGITS),
        distrax.Normal(LOGITS, B),
        distrax.Normal(A, STICK),
    )
    x = np.asarray(getattr(posterior, name).sample(seed=KEY, sample_shape=DRAWS), float)
    if name == "stick":
        x = x.clip(max=1 - 1e-8)
        ratio = np.log(A * B * x ** (A - 1) * (1 - x**A) ** (B - 1)) - stats.beta(5, 1).logpdf(x)
    elif name == "gate":
        prior = stats.bernoulli([0.9, 0.45, 0.315])
        ratio = stats.bernoulli(special.expit(LOGITS)).logpmf(x) - prior.logpmf(x)
    else:
        own = stats.norm(LOGITS, B) if name == "raw_allocation" else stats.norm(A, STICK)
        ratio = own.logpdf(x) - stats.norm.logpdf(x)
    error = np.abs(vae.divergences(posterior, STICK)[name] - ratio.mean(0))
    assert (error < 5 * ratio.std(0) / DRAWS**0.5).all()


def test_kumaraswamy_has_its_cdf_and_density():
    distribution = Kumaraswamy(jnp.array(2.0), jnp.array(3.0))
    draws = distribution.sample(seed=KEY, sample_shape=5000)
    assert stats.kstest(draws, lambda x: 1 - (1 - x**2) ** 3).pvalue > 1e-3
    assert_close(distribution.prob(jnp.array(0.5)), 6 * 0.5 * 0.75**2)


def test_digamma_matches_scipy():
    x = np.geomspace(1, 1e4, 50)
    assert_close(_digamma(jnp.asarray(x)), special.digamma(x), 2e-6)


def test_a_relaxed_gate_is_open_as_often_as_its_bernoulli():
    draws = relaxed_bernoulli_logit(jnp.asarray(LOGITS), 0.5).sample(seed=KEY, sample_shape=DRAWS)
    assert_close((draws > 0).mean(0), special.expit(LOGITS), 5e-3)


def test_allocations_follow_the_formula():
    weight = special.expit(LOGITS) * np.exp(2 * B)
    assert_close(vae.allocate(B, LOGITS, 3), weight[None] / weight.sum())
