"""FedFusion as an aggregator."""

import jax

from fedfusion_jax.core.types import NORM_INPUTS, Anatomy, Setup, Tree
from fedfusion_jax.fusion import FusionSettings, fusion_weights, norm_blocks
from fedfusion_jax.fusion.features import feature_paths, with_inputs
from fedfusion_jax.round.stages import Aggregate, Aggregator
from fedfusion_jax.round.views import Cohort


def as_measured(cohort: Cohort) -> tuple[Tree, Anatomy]:
    """The cohort's models and their anatomy, with any moments that came as running statistics."""
    if NORM_INPUTS not in cohort.messages:
        return cohort.models, cohort.anatomy
    return cohort.models | {NORM_INPUTS: cohort.messages[NORM_INPUTS]}, with_inputs(cohort.anatomy)


def fusion(settings: FusionSettings | None = None) -> Aggregator:
    """Algorithm 1's server: average the inferred components instead of the clients.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "groups:4,1", examples_per_client=40)
    >>> aggregator = ff.aggregators.fusion()
    >>> algorithm = ff.fedavg(ff.models.MLP(10), optax.sgd(0.01), aggregator=aggregator)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm))(state, data)
    >>> info.allocations.shape  # (clients, components)
    (5, 15)
    """
    chosen = settings or FusionSettings()

    def init(setup: Setup) -> Tree:
        feature_paths(with_inputs(setup.anatomy).norm_layers, chosen.features)  # may refuse
        return ()

    def update(cohort: Cohort, state: Tree, key: jax.Array) -> tuple[Aggregate, Tree]:
        models, anatomy = as_measured(cohort)
        blocks = norm_blocks(models, anatomy.norm_layers, chosen.features)
        report = fusion_weights(key, blocks, cohort.sizes, chosen)._asdict()
        return Aggregate(report.pop("weights"), report), state

    return Aggregator(init, update, reads_inputs=True)
