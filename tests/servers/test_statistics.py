import jax
import numpy as np
import optax
import pytest

import fedfusion_jax as ff
from tests.support import KEY, REPORTER, Tiny, assert_close, blobs, constants, play

SGD = optax.sgd(0.1)


@pytest.mark.parametrize(
    ("policy", "variance"), [("average", 1), ("pooled", 4), ("frozen", 4), ("local", 1)]
)
def test_variances_are_averaged_or_pooled(policy, variance):
    algorithm = ff.fedavg(REPORTER, SGD, norm_stats=policy)
    state, _ = play(algorithm, constants([[0, 1], [4, 1]], [10, 30]))
    assert_close(state.variables["batch_stats"], {"mean": 3, "var": variance})


@pytest.mark.parametrize("make", [ff.fedavgm, ff.fedadam, ff.fedyogi, ff.fednova, ff.scaffold])
def test_optimisers_leave_the_statistics_alone(make):
    state, _ = play(make(REPORTER, SGD), constants([[0, 0.01]] * 2, [1, 99]), rounds=5)
    assert_close(state.variables["batch_stats"]["var"][0], 0.01, 1e-7)


def test_the_median_protects_pooled_statistics_too():
    data = constants([[1, 2], [2, 3], [1e6, 1e6]], [1, 1, 1])
    state, _ = play(ff.median(REPORTER, SGD, norm_stats="pooled"), data)
    assert_close(state.variables["batch_stats"], {"mean": 2, "var": 3 + 1})


def test_frozen_statistics_stay_fixed_while_clients_go_on_measuring():
    def update(cohort, state, key):
        return ff.Aggregate(cohort.shares, cohort.models["batch_stats"]["odd"]), state

    rule, data = ff.Aggregator(lambda *_: (), update), blobs([20, 20])
    algorithm = ff.fedavg(Tiny(), SGD, norm_stats="frozen", freeze_round=3, aggregator=rule)
    state, one_round = ff.init(KEY, algorithm, data), jax.jit(ff.make_round(algorithm))
    means = []
    for _ in range(4):
        state, info = one_round(state, data)
        means.append(state.variables["batch_stats"]["odd"]["mean"].tolist())
    assert means[0] != means[1] == means[2] == means[3]
    assert not np.allclose(*info.report["mean"])
