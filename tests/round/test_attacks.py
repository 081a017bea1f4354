"""Attacks, against hand calculations on clients whose honest updates are known."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedfusion_jax as ff
from fedfusion_jax import attacks
from fedfusion_jax.round.attack import Attackers
from tests.support import BOWL, KEY, assert_close, constants, federation, play

STEP = optax.sgd(1.0)
VALUES, SIZES = np.array([[1.0, 0], [2, 5], [4, -3], [8, 1], [16, 2]]), np.array([1, 2, 3, 1, 2])
DATA = constants(VALUES, SIZES.tolist())
SHOWING = ff.Server(
    lambda setup: (),
    lambda given, s, key: (given._replace(report={"sent": given.cohort.models["params"]["w"]}), s),
)


def attacked(attack, data=DATA, placement=None):
    """The updates that the server saw, who attacked, and the new model."""
    algorithm = ff.fedavg(BOWL, STEP, attack=attack, server=SHOWING)
    state, info = play(algorithm, data, placement=placement)
    bad = np.isin(range(data.clients), info.attackers)
    assert bad.sum() == attack.attackers
    assert_close(info.attackers_weight, info.weights[bad].sum())
    return np.array(info.sent), bad, state.variables["params"]["w"]


@pytest.mark.parametrize(
    ("attack", "expected"),
    [
        (attacks.sign_flip(2, 3.0), lambda own, honest: -3 * own),
        (attacks.alie(2, 1.5), lambda own, honest: honest.mean(0) + 1.5 * honest.std(0, ddof=1)),
        (attacks.ipm(2), lambda own, honest: -0.1 * honest.mean(0)),
    ],
)
def test_attackers_send_what_the_attack_says_and_the_others_what_they_trained(attack, expected):
    spread = ff.Placement(jax.devices()[:2], chunk=2) if attack.forge else None
    sent, bad, model = attacked(attack, placement=spread)
    wanted = VALUES.copy()
    wanted[bad] = expected(VALUES[bad], VALUES[~bad])
    assert_close((sent, model), (wanted, SIZES @ wanted / SIZES.sum()))


def test_alie_takes_its_z_from_the_numbers_of_clients_and_attackers():
    values = np.random.default_rng(0).normal(size=(50, 1))
    sent, bad, _ = attacked(attacks.alie(5), constants(values, [1] * 50))
    assert_close((sent[bad] - values[~bad].mean()) / values[~bad].std(ddof=1), 0.084, 1e-3)


def test_mimics_pick_the_client_furthest_along_the_direction_of_most_variance_and_keep_to_it():
    algorithm = ff.fedavg(BOWL, STEP, attack=attacks.mimic(1), server=SHOWING)
    one_round = jax.jit(ff.make_round(algorithm))
    state, info = one_round(ff.init(KEY, algorithm, DATA), DATA)
    honest = np.setdiff1d(range(5), info.attackers)
    centred = VALUES[honest] - VALUES[honest].mean(0)
    target = honest[np.abs(centred @ np.linalg.svd(centred)[2][0]).argmax()]
    assert (np.array(info.sent)[honest] == VALUES[honest]).all()
    assert_close(info.sent[info.attackers[0]], VALUES[target])
    later = VALUES.copy()
    later[target] = VALUES[honest].mean(0)
    assert_close(
        one_round(state, constants(later, SIZES.tolist()))[1].sent[info.attackers[0]], later[target]
    )


def test_noise_has_its_scale_and_differs_between_attackers():
    sent, bad, _ = attacked(attacks.noise(2, 0.1), constants(np.ones((3, 4000)), [1] * 3))
    assert (sent[~bad] == 1).all()
    assert_close(np.cov(sent[bad]) * 100, np.eye(2), 0.06)


def test_only_the_attackers_training_labels_change():
    labels = np.arange(900) % 3 // 2 * 3  # 0, 0, 3, ...
    data = federation(np.zeros((900, 1)), labels, [200, 0, 200, 200, 200], classes=4)
    index = np.random.default_rng(0).permutation(900)
    data = data.replace(train=data.train.replace(index=jnp.asarray(index)))
    owners = np.empty(900, int)
    owners[index] = np.repeat([0, 2, 3, 4, 5], [200, 200, 200, 200, 100])
    for attack in (attacks.label_flip(3), attacks.random_labels(3)):
        attackers = Attackers.of(attack, KEY, 5)
        after, bad = jax.jit(attackers.poisoned)(data), np.isin(owners, attackers.ids)
        y = np.array(after.train.y)
        assert (y[~bad] == labels[~bad]).all() and (after.test.y == labels).all()
        counts = [np.bincount(y[owners == k], minlength=4).tolist() for k in range(5)]
        assert after.label_counts.tolist() == counts
        if attack.relabel.__name__ == "relabel":
            assert np.abs(np.bincount(y[bad]) / bad.sum() - 0.25).max() < 0.06
        else:
            assert (y[bad] == 3 - labels[bad]).all()


def test_clients_train_on_the_flipped_labels_even_when_pooled():
    model = BOWL._replace(loss=lambda outputs, y: outputs * y)
    flipped = ff.centralized(model, STEP, local_epochs=1, attack=attacks.label_flip(1))
    state, _ = play(flipped, constants([4] * 4, [1] * 4))
    assert_close(state.variables["params"]["w"], np.ones(1))


def test_the_seed_picks_the_attackers_evenly_and_more_add_to_fewer():
    def chosen(count):
        pick = jax.vmap(lambda key: Attackers.of(attacks.mimic(count), key, 10).ids)
        return np.array(jax.jit(pick)(jax.random.split(KEY, 2000)))

    two, three = chosen(2), chosen(3)
    assert np.abs(np.bincount(two.ravel()) / 2000 - 0.2).max() < 0.03
    assert (two[:, :, None] == three[:, None]).any(2).all()


@pytest.mark.parametrize(("count", "message"), [(5, "only 5 clients"), (0.1, "whole number")])
def test_an_impossible_number_of_attackers_is_refused(count, message):
    with pytest.raises(ff.InputError, match=message):
        play(ff.fedavg(BOWL, STEP, attack=attacks.noise(count)), DATA)
