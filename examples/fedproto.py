"""FedProto (Tan et al., arXiv 2105.00243): clients share class means, but keep their heads.

fedfusion run --partition shards:3 --algorithm examples/fedproto.py:fedproto
"""

import jax
import jax.numpy as jnp

import fedfusion_jax as ff


def fedproto(model, optimizer, *, strength=1.0, **options):
    def loss(outputs, params, local):
        means = local.extras["means"][local.batch.y]  # zero for a class that nobody has sent yet
        gaps = jnp.square(local.batch_features(params) - means).mean(1)
        return local.loss(outputs) + strength * means.any(1) * gaps

    def train(variables, state, local):
        def add(total, batch):
            labels = jax.nn.one_hot(batch.y, len(total), axis=0) * batch.mask[None]
            return total + labels @ local.features(reply.model, batch.x)

        reply, counts = local.train(variables), local.label_counts[:, None]
        means = local.fold(add, jnp.zeros_like(local.extras["means"])) / jnp.maximum(counts, 1)
        return reply._replace(message={"means": means, "held": jnp.sign(counts)}), state

    def gather(proposal, means, key):
        sums, holders = proposal.message["means"], proposal.message["held"]
        unmoved = proposal._replace(variables=proposal.current)  # no model is shared
        return unmoved, jnp.where(holders > 0, sums / holders, means)

    server = ff.Server(
        init=lambda setup: jnp.zeros(setup.output_shape[::-1]),
        update=gather,
        send=lambda broadcast, means: broadcast._replace(extras={"means": means}),
    )
    clients = [ff.ClientRule(loss=loss), ff.Client(update=train, server=server)]
    return ff.fedavg(model, optimizer, client=clients, local="*", **options)
