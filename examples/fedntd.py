"""A client: FedNTD, or not-true distillation (Lee et al., arXiv 2106.03097).

fedfusion run --partition dirichlet:0.1 --algorithm fedavg:client=examples/fedntd.py:client
"""

import jax
import jax.numpy as jnp

import fedfusion_jax as ff


def client(beta=1.0, tau=1.0):
    """Keeps the global model's odds between the classes that an example does not belong to."""

    def loss(outputs, params, local):
        true = jax.nn.one_hot(local.batch.y, outputs.shape[1], dtype=bool)
        teacher, student = (
            jax.nn.log_softmax(jnp.where(true, -1e9, logits / tau))
            for logits in (local.model.predict(local.variables, local.batch.x), outputs)
        )
        divergence = jnp.sum(jnp.exp(teacher) * (teacher - student), 1, where=~true)
        return local.loss(outputs) + beta * tau**2 * divergence

    return ff.ClientRule(loss=loss)
