"""An uplink: top-k with error feedback (Stich et al., arXiv 1809.07599).

fedfusion run --algorithm fedavg:uplink=examples/top_k.py:uplink,keep=0.05
"""

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

import fedfusion_jax as ff


def uplink(keep=0.1):
    """Sends the largest changes of the parameters, and owes the rest to the next round."""

    def update(update, owed, local):
        whole, unflatten = ravel_pytree(optax.tree.add(update["params"], owed))
        _, largest = jax.lax.top_k(jnp.abs(whole), max(1, round(keep * whole.size)))
        sent = jnp.zeros_like(whole).at[largest].set(whole[largest])
        report = {"owed_norm": jnp.linalg.norm(whole - sent)}
        size = 8 * len(largest) + sum(x.nbytes for x in jax.tree.leaves(update["batch_stats"]))
        message = ff.Message({**update, "params": unflatten(sent)}, report, bytes=size)
        return message, unflatten(whole - sent)

    return ff.Uplink(lambda setup: optax.tree.zeros_like(setup.variables["params"]), update)
