"""A client: logit adjustment (Menon et al., arXiv 2007.07314).

fedfusion run --partition dirichlet:0.1 --algorithm fedavg:client=examples/logit_adjustment.py:rule
"""

import jax.numpy as jnp

import fedfusion_jax as ff


def rule(strength=1.0):
    """Adds the log of the client's own label counts to its logits while it trains."""

    def loss(outputs, params, local):
        return local.loss(outputs + strength * jnp.log(local.label_counts + 1)[None])

    return ff.ClientRule(loss=loss)
