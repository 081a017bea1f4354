"""A client: Ditto (Li et al., arXiv 2012.04221).

fedfusion run --partition dirichlet:0.1 --algorithm fedavg:client=examples/ditto.py:client
"""

import fedfusion_jax as ff


def client(pull=0.1):
    """Trains a personal model too, pulled towards the global one, and is scored with it."""

    def update(variables, personal, local):
        own = local.train(personal, ff.clients.proximal(pull))
        reply = local.train(variables)
        return reply._replace(report={"personal_loss": own.loss}), own.model

    return ff.Client(
        init=lambda setup: setup.variables,
        update=update,
        personalise=lambda variables, personal, local: personal,
    )
