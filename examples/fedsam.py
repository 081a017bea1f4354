"""A client: FedSAM (Qu et al., arXiv 2206.02618).

fedfusion run --partition dirichlet:0.1 --algorithm fedavg:client=examples/fedsam.py:client
"""

import jax
import optax

import fedfusion_jax as ff


def client(rho=0.05):
    """Takes each step's gradient at the worst point within `rho` of the parameters.

    It replaces the gradient that it is given, so join it before other clients.
    """

    def gradient(grads, params, local):
        worst = optax.tree.add_scale(params, rho / (optax.tree.norm(grads) + 1e-12), grads)
        return jax.grad(local.objective)(worst)

    return ff.ClientRule(gradient=gradient)
