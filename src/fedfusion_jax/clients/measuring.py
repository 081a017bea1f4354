"""A client that tells the server what its normalisation layers are given."""

import jax.numpy as jnp

from fedfusion_jax.core.types import NORM_INPUTS, Variables
from fedfusion_jax.round.local import Local
from fedfusion_jax.round.stages import Client


def measuring(client: Client) -> Client:
    """`client` with a message for the normalisation layers that keep no running statistics.

    It holds the mean and the variance of each one's input, averaged over the training batches.
    """

    def tallies(local: Local) -> Variables:
        blank = {
            name: dict.fromkeys(("mean", "var"), jnp.zeros(width, jnp.float32))
            for name, width in local.anatomy.norm_inputs
        }
        return {NORM_INPUTS: blank} if blank else {}

    return client._replace(hooks=client.hooks._replace(tallies=tallies))
