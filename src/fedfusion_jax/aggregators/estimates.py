"""The server's memory of each client's estimated labels and domain."""

import functools

import jax
import jax.numpy as jnp

from fedfusion_jax.aggregators.fused import as_measured
from fedfusion_jax.core import trees
from fedfusion_jax.core.representation import get_output_bias
from fedfusion_jax.core.types import Anatomy, Report, Setup
from fedfusion_jax.fusion import screening
from fedfusion_jax.fusion.estimates import Estimates, is_due, read_models
from fedfusion_jax.round.stages import Memory
from fedfusion_jax.round.views import Cohort
from fedfusion_jax.tasks import has_classes

NAME = "distributions"


def _readable(anatomy: Anatomy) -> Anatomy:
    """Drop what is only noise: a head without classes or bias, and measured shifts and scales."""
    measured = dict(anatomy.norm_inputs)
    layers = tuple(
        layer._replace(shift=None, scale=None) if layer.mean and layer.name in measured else layer
        for layer in anatomy.norm_layers
    )
    head = anatomy.output_layer if has_classes(anatomy.task) and get_output_bias(anatomy) else None
    return anatomy._replace(norm_layers=layers, output_layer=head)


@functools.cache  # so that the sampler and the aggregator bring the same one
def distributions(domains: bool) -> Memory:
    """Keeps `Estimates`: label mixes from the output layer, and `domains` from the VAE."""

    def init(setup: Setup) -> Estimates:
        layer = _readable(setup.anatomy).output_layer
        classes = max(trees.at(setup.variables, layer[0]).size, 2) if layer else 0
        return Estimates.empty(setup.clients, classes)

    def update(cohort: Cohort, old: Estimates, key: jax.Array) -> tuple[Report, Estimates]:
        models, anatomy = as_measured(cohort)
        restraints = screening.restraints(cohort.lengths, cohort.steps)
        usual = cohort.shares * restraints**2  # moments have no start, so their mean stands in
        moments = {name: own for name, own in models.items() if name not in cohort.start}
        start = cohort.start | trees.weighted_sum(usual / usual.sum(), moments)
        reading = read_models(models, start, _readable(anatomy), cohort.steps, restraints)
        new = old.after(cohort.ids, reading)
        if domains and anatomy.norm_layers:
            found = jax.lax.cond(is_due(cohort.round), new.refitted, lambda key: new.domains, key)
            new = new._replace(domains=found)
        doubted = cohort.present & (new.of(cohort.ids).credibility < 0.5)
        return {"domains": jnp.count_nonzero(new.domains.weights), "doubted": doubted.sum()}, new

    return Memory(NAME, init, update, reads_inputs=domains)
