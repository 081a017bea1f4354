import jax
import jax.numpy as jnp
import numpy as np
import optax

import fedfusion_jax as ff
from fedfusion_jax.round.views import Population
from tests.support import BOWL, KEY, constants, play


def draws(sampler, sizes, wanted, online=None, remembered=None):
    """400 cohorts. A client's loss is its id."""
    population = Population(
        jnp.array(sizes), online, wanted, jnp.array(1), remembered, lambda ids: 1.0 * ids
    )
    choose = jax.jit(jax.vmap(lambda key: sampler.update(population, (), key)[0].ids))
    return np.sort(choose(jax.random.split(KEY, 400)), 1)


def test_power_of_choice_takes_the_worst_served_of_those_online():
    online = jnp.array([True] * 5 + [False])
    cohorts = draws(ff.samplers.power_of_choice(3), [1, 1, 1, 1, 0, 1], 2, online)
    assert (cohorts == [2, 3]).all()


def test_power_of_choice_draws_its_candidates_by_size():
    cohorts = draws(ff.samplers.power_of_choice(1), [3, 1], 1)
    assert abs((cohorts == 0).mean() - 0.75) < 0.06


def test_power_of_choice_averages_the_chosen_clients_equally():
    algorithm = ff.fedavg(BOWL, optax.sgd(1.0), sampler=ff.samplers.power_of_choice())
    state, info = play(algorithm, constants([1, -5, 2, 4], [40, 2, 3, 35]), clients_per_round=2)
    assert info.weights.tolist() == [0.5, 0.5] and state.variables["params"]["w"] == -0.5


def test_clustered_cohorts_hold_each_cluster_in_proportion_and_favour_nobody():
    kinds = np.array([0, 1, 0, 0, 1, 0, 0, 1, 0])
    remembered = {"directions": jnp.eye(2)[kinds]}
    cohorts = draws(ff.samplers.clustered(), [1] * 9, 3, remembered=remembered)
    assert (np.diff(cohorts) > 0).all()
    assert (kinds[cohorts].sum(1) == 1).mean() > 0.95  # 54% of uniform cohorts do
    assert np.abs(np.bincount(cohorts.ravel()) / 400 - 1 / 3).max() < 0.08
