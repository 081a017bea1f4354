"""A sampler: power-of-choice (Cho et al., arXiv 2010.01243).

fedfusion run --clients-per-round 3 --algorithm fedavg:sampler=examples/power_of_choice.py:sampler
"""

import jax
import jax.numpy as jnp

import fedfusion_jax as ff


def sampler(oversample=2):
    """Draws candidates in proportion to their sizes, and takes those with the highest losses."""

    def update(population, state, key):
        sizes, wanted = population.sizes, population.cohort_size
        lots = jnp.log(sizes) + jax.random.gumbel(key, sizes.shape)
        _, candidates = jax.lax.top_k(lots, min(oversample * wanted, len(sizes)))
        losses, worst = jax.lax.top_k(population.losses(candidates), wanted)
        return ff.Selection(candidates[worst], {"highest_loss": losses[0]}), state

    return ff.Sampler(lambda setup: (), update, by_size=True)
