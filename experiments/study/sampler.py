"""A sampler that leaves some clients out, so that a study can score those that never trained."""

from typing import Any

import jax
import jax.numpy as jnp

import fedfusion_jax as ff


def four_in_five() -> ff.Sampler:
    """Draws uniformly, but never a client whose id ends in 4 or 9."""
    uniform = ff.samplers.uniform()

    def update(population: Any, state: Any, key: jax.Array) -> Any:
        allowed = jnp.arange(len(population.sizes)) % 5 != 4
        return uniform.update(
            population._replace(online=population.reachable & allowed), state, key
        )

    return uniform._replace(update=update)
