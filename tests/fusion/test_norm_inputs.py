"""Fusion for models without running statistics."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx

import fedfusion_jax as ff
from fedfusion_jax.core.types import NORM_INPUTS
from fedfusion_jax.round.stages import Aggregate, Aggregator, no_state
from tests.support import KEY, Tiny, assert_close, blobs, federation, play

SHOWING = Aggregator(
    no_state,
    lambda cohort, state, key: (Aggregate(cohort.shares, dict(cohort.messages)), state),
    reads_inputs=True,
)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.LayerNorm(name="first")(jnp.stack([x, 3 * x], 1))
        return nn.Dense(3, name="output")(nn.remat(nn.LayerNorm)(name="lifted")(x).mean(1))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.first, self.output = nnx.RMSNorm(4, rngs=rngs), nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        return self.output(self.first(jnp.stack([x, 3 * x], 1)).mean(1))


@pytest.mark.parametrize("module", [Linen(), Nnx])
def test_a_client_sends_the_moments_of_what_enters_a_frozen_layer_and_they_count_whole(module):
    data, parts = blobs([5, 8]), {"trainable": "output", "uplink": ff.uplinks.topk(1 / 15)}
    _, info = play(
        ff.fedavg(module, optax.sgd(0.1), batch_size=8, aggregator=SHOWING, **parts), data
    )
    inputs = [np.concatenate([x, 3 * x]) for x in np.split(np.asarray(data.train.x[:13]), [5])]
    expected = {
        "mean": np.array([x.mean(0) for x in inputs]),
        "var": np.array([x.var(0) for x in inputs]),
    }
    assert_close(info.report[NORM_INPUTS], {"first": expected})
    one_value_and_its_place = 4 + 1
    assert info.bytes_up == 2 * (one_value_and_its_place + 2 * 4 * 4)


def test_only_layers_without_running_statistics_are_measured():
    def measured(**options):
        algorithm = ff.fedfusion(Tiny(), optax.sgd(0.1), **options)
        state = jax.eval_shape(lambda data: ff.init(KEY, algorithm, data), blobs([4]))
        return state.anatomy.norm_inputs

    assert measured() == ()
    assert measured(trainable="output") == (("odd", 5),)


def test_fedfusion_finds_the_groups_of_a_model_whose_normalisation_is_frozen():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(9 * 40, 4)) + np.repeat([0] * 6 + [4] * 3, 40)[:, None] * [1, -1, 2, 0]
    data = federation(x, rng.integers(0, 3, len(x)), [40] * 9, 3)
    _, info = play(ff.fedfusion(Linen(), optax.sgd(0.01), trainable="output"), data)
    groups = info.allocations.argmax(1).tolist()
    assert groups == [groups[0]] * 6 + [groups[-1]] * 3 and groups[0] != groups[-1]
    assert info.weights[6:].sum() > 0.4  # FedAvg gives them a third
