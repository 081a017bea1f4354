"""How fast each client computes and communicates, and how often it fails."""

import jax
import jax.numpy as jnp
from flax import struct

SECONDS_PER_EXAMPLE, BYTES_UP, BYTES_DOWN = 0.01, 1.25e6, 5e6
"""Those of a usual client: 100 examples a second, and a link of 10 Mbit/s up and 40 down."""


class Profiles(struct.PyTreeNode):
    """The clients' devices. Each array is `(clients,)` float32."""

    seconds_per_example: jax.Array
    up: jax.Array  # bytes a second
    down: jax.Array
    dropout: jax.Array  # the chance that work which a client has begun never arrives

    @classmethod
    def of(
        cls,
        slowness: jax.Array,
        seconds_per_example: float = SECONDS_PER_EXAMPLE,
        up: float = BYTES_UP,
        down: float = BYTES_DOWN,
        dropout: float = 0.0,
    ) -> "Profiles":
        """Clients that take `slowness` times as long as the usual one, for everything."""
        slowness = jnp.asarray(slowness, jnp.float32)
        failing = jnp.full_like(slowness, dropout)
        return cls(seconds_per_example * slowness, up / slowness, down / slowness, failing)
