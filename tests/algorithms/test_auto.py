import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedfusion_jax as ff
from fedfusion_jax.fusion.estimates import Estimates
from fedfusion_jax.round.views import Population
from tests.support import KEY, REPORTER, constants

SGD = optax.sgd(0.01, momentum=0.9)


@jax.jit
def twelve_rounds(data):
    options = {"batch_size": 10, "domains": False, "attack": ff.attacks.random_labels(1)}
    model, optimizer = ff.models.MLP(10, widths=(32,)), optax.sgd(0.03, momentum=0.9)
    algorithm = ff.fedfusion_auto(model, optimizer, **options)
    one_round = ff.make_round(algorithm, clients_per_round=6)
    first = ff.init(KEY, algorithm, data)
    state, infos = jax.lax.scan(lambda state, _: one_round(state, data), first, length=12)
    return state.server["remembered"]["distributions"].records, infos


def test_it_meets_everyone_and_then_covers_the_classes():
    groups = np.repeat(range(5), [8, 4, 2, 2, 2])
    data = ff.federate(ff.load("digits"), "groups:8,4,2,2,2", examples_per_client=30)
    records, infos = twelve_rounds(data)
    assert sorted(infos.clients[:3].ravel()) == list(range(18))
    assert np.mean([len(set(groups[ids])) for ids in np.array(infos.clients[3:])]) > 4.5
    honest = np.arange(18) != infos.attackers[0, 0]
    assert np.abs(records.mixes - data.label_counts / 30)[honest].sum(1).mean() < 0.5


def test_only_the_client_with_random_labels_makes_the_model_less_sure():
    records, infos = twelve_rounds(ff.federate(ff.load("digits"), "iid", 18, 30))
    assert np.flatnonzero(records.confidence < 0).tolist() == infos.attackers[0].tolist()


def test_among_many_clients_the_sampler_returns_to_rare_ones_that_are_online():
    clients, rare = 2000, jnp.array([5, 70, 100])
    known = Estimates.empty(clients, 2)
    mixes = jnp.eye(2)[jnp.zeros(clients, int).at[rare].set(1)]
    known = known._replace(records=known.records._replace(visits=jnp.ones(clients), mixes=mixes))
    online, remembered = jnp.arange(clients) != 70, {"distributions": known}
    population = Population(jnp.ones(clients), online, 6, jnp.array(20), remembered, None)
    sampler, loads = ff.samplers.balanced(), dict.fromkeys(("load", "round"), jnp.zeros(clients))
    ids = set(jax.jit(lambda: sampler.update(population, loads, KEY)[0].ids)().tolist())
    assert len(ids) == 6 and ids & {5, 70, 100} == {5, 100}


@pytest.mark.parametrize(("gap", "frozen"), [(1.0, [0, 0, 0, 1, 1]), (0.1, [0] * 5)])
def test_statistics_freeze_once_they_settle_if_the_clients_own_differ(gap, frozen):
    """They move in round 1 only. The share of the variance between clients is 1/2 or 1/101."""
    data = constants([[5 + gap, 1], [5 - gap, 1]], [2, 2])
    algorithm = ff.fedavg(REPORTER, SGD, norm_stats="auto")
    _, history = ff.simulate(algorithm, ff.init(KEY, algorithm, data), data, 5)
    assert history.frozen.tolist() == frozen
