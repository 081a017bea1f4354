"""`norm_stats=shared`, and the client whose steps are short while it holds."""

import functools

import jax
import numpy as np
import optax
import pytest

import fedfusion_jax as ff
from tests.support import KEY, REPORTER, SLOPE, Tiny, assert_close, blobs, constants, play

SGD = optax.sgd(1.0)
SHARING = ff.fedavg(
    REPORTER,
    SGD,
    local_epochs=1,
    batch_size=100,
    norm_stats="shared",
    client=ff.clients.short_steps(0.1),
)


@functools.partial(jax.jit, static_argnums=0)
def three_rounds(algorithm, data):
    return ff.simulate(algorithm, ff.init(KEY, algorithm, data), data, 3)


@pytest.mark.parametrize(("gap", "frozen"), [(1.0, [0, 1, 1]), (0.15, [0, 0, 0])])
def test_steps_are_short_once_the_statistics_disagree_beyond_chance(gap, frozen):
    data = constants([[5 + gap, 1], [5 - gap, 1]] * 2, [50] * 4)
    state, history = three_rounds(SHARING, data)
    assert history.frozen.tolist() == frozen
    assert_close(history.disagreement, np.full(3, gap**2 / (1 + gap**2) - 1 / 50))
    assert_close(state.variables["batch_stats"], {"mean": np.array(5), "var": 1 + gap**2})
    assert_close(state.variables["params"]["w"][0], -5 * (3 - 0.9 * sum(frozen)))


@pytest.mark.parametrize("units", [1e3, 1e18])
def test_a_client_in_other_units_does_not_set_the_scale(units):
    state, _ = three_rounds(SHARING, constants([[0, 1]] * 3 + [[units, units**2]], [50] * 4))
    assert state.variables["batch_stats"]["var"][0] < 2.5


def test_what_the_running_averages_kept_of_the_past_is_taken_out():
    data = blobs([8, 16])
    algorithm = ff.fedavg(Tiny(), optax.sgd(0.0), batch_size=16, norm_stats="shared")
    state, _ = play(algorithm, data)
    assert state.anatomy.momenta == (("odd", 0.9),)
    inputs = np.array(data.train.x[:24] @ state.variables["params"]["Dense_0"]["kernel"])
    expected = {"mean": inputs.mean(0), "var": inputs.var(0)}
    assert_close(state.variables["batch_stats"]["odd"], expected, 1e-4)


def test_a_client_with_fewer_steps_goes_as_far():
    client = ff.clients.short_steps(0.1)
    algorithm = ff.fedavg(SLOPE, SGD, local_epochs=1, batch_size=1, client=client)
    state, _ = play(algorithm, constants([[1, 0], [0, 1]], [1, 3]))
    assert_close(state.variables["params"]["w"], -0.2 * np.array([1, 3]) / 4)
