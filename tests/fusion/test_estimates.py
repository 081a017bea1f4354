"""The pieces of fedfusion-auto and fedfusion-personal, on arrays with known answers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, strategies as st
from sklearn.metrics import adjusted_rand_score

from fedfusion_jax.fusion import screening
from fedfusion_jax.fusion.balancing import even_cohort, even_weights
from fedfusion_jax.fusion.components import succession
from fedfusion_jax.fusion.estimates import RECENT, WIDTH, Estimates, Reading
from fedfusion_jax.fusion.features import standardise
from fedfusion_jax.fusion.sketch import sketch
from tests.support import KEY, assert_close

after, refitted = jax.jit(Estimates.after), jax.jit(Estimates.refitted)
offsets, allocations = jax.jit(Estimates.offsets), jax.jit(Estimates.allocations)
IDS = jnp.arange(40)


def knowing(mixes, features=None, confidences=0.0, steps=10.0, agreements=0.0):
    """The estimates after one reply from each of 40 clients."""
    features = np.zeros((40, 200)) if features is None else features
    steps, confidences, agreements = (x * jnp.ones(40) for x in (steps, confidences, agreements))
    reading = Reading(steps, mixes, [features], confidences, agreements)
    return after(Estimates.empty(40, 4), IDS, reading)


def test_a_sketch_keeps_lengths_however_the_numbers_are_cut_into_blocks():
    rows = np.random.default_rng(0).normal(size=(3, 5000)) + 1
    whole = sketch([rows], 256)
    assert_close(sketch([rows[:, :77], rows[:, 77:]], 256), whole, 1e-4)
    assert_close(np.linalg.norm(whole, axis=1), np.linalg.norm(rows, axis=1), 0.15)


def test_one_enormous_feature_still_stands_out():
    features = standardise([jnp.array([[1e20], [0], [1], [2]])], jnp.ones(4, bool))
    assert_close(features[:, 0], np.array([3, -1, -1, -1]) / 3**0.5)


def test_the_vae_finds_domains_beneath_label_skew_and_none_where_labels_explain_all():
    rng = np.random.default_rng(0)
    truth, mixes = np.repeat(range(3), [27, 9, 4]), rng.dirichlet([0.3] * 4, 40)
    labelled = mixes @ rng.normal(size=(4, 200)) * 2 + 0.3 * rng.normal(size=(40, 200))
    for shift, expected in ((1, truth), (0, 0 * truth)):
        estimates = knowing(mixes, labelled + shift * rng.normal(size=(3, 200))[truth])
        estimates = estimates._replace(domains=refitted(estimates, KEY))
        assert adjusted_rand_score(expected, allocations(estimates, IDS).argmax(1)) == 1


def test_a_mix_is_kept_from_the_first_reply_and_a_stranger_is_taken_for_the_mean():
    mixes = np.eye(4)[np.repeat([0, 1], 20)]
    first = knowing(mixes, steps=10.0 * (IDS < 30))
    assert_close(offsets(first, IDS)[35, :4], np.array([2 / 3, 1 / 3, 0, 0]) - 0.25)
    reading = Reading(jnp.ones(40), mixes[::-1], [np.zeros((40, 200))], 0.0 * IDS, 0.0 * IDS)
    second = after(first, IDS, reading)
    assert_close(second.records.mixes, np.concatenate([mixes[:30], mixes[:10]]))


def test_a_rare_client_is_promoted_unless_it_makes_the_model_less_sure():
    mixes, shares = np.eye(4)[np.repeat(range(4), [34, 2, 2, 2])], jnp.full(40, 1 / 40)
    weigh = jax.jit(lambda known: even_weights(known, IDS, shares, jnp.ones(40), 1e-4, 10))
    assert_close(weigh(knowing(mixes))[34:], np.full(6, 1 / 8), 0.01)
    doubted = knowing(mixes, confidences=jnp.where(IDS == 39, -0.8, 0.5))
    assert abs(weigh(doubted)[39] - 1 / 40) < 1e-6 and weigh(doubted)[38] > 0.2
    assert_close(offsets(doubted, IDS)[39, :4], mixes[:39].mean(0) - 0.25)

    # The last two contradict each other. Only the one that unsettles the model loses its share.
    opposed = knowing(mixes, None, jnp.where(IDS == 39, -0.05, 0.5), agreements=-1.0 * (IDS >= 38))
    assert weigh(opposed)[39] < 1e-4 and weigh(opposed)[38] > 0.2


def test_a_client_is_compared_with_its_lookalikes_and_not_with_the_absent():
    statistics = np.array([[1.0, 1], [1, 1], [1, 1], [-3, 3], [-3, 3], [1, 1]])
    moves = np.array([[2.0, 0], [1, 0], [-5, 0], [0, 1], [3, 4], [-1, 0]])
    found = screening.agreements(statistics, moves, np.eye(6), jnp.arange(6) < 5)
    assert_close(found[:5], np.array([0, 0, -1, 0.8, 0.8]))


def test_a_client_without_a_neighbour_is_not_blamed_unless_all_labels_are_balanced():
    statistics, moves = np.array([[1.0, 1], [1, 1], [-2, -2]]), np.array([[1.0], [2], [-1]])
    skewed, balanced, present = np.eye(3), np.full((3, 3), 1 / 3), jnp.ones(3, bool)
    assert_close(screening.agreements(statistics, moves, skewed, present), np.array([1, 1, 0]))
    assert_close(screening.agreements(statistics, moves, balanced, present), np.array([1, 1, -1]))


def test_a_fall_in_confidence_that_the_cohort_shares_is_nobodys_fault():
    sent, across = np.array([[3.0, -3, 0, 0], [4, -4, 0, 0]]), np.array([0.0, 0, 1, -1])
    moves = np.array([[-6.0, -8], [0, -1], [1, 0]])  # cosines −1, −0.8 and 0.6
    kernel, bias = moves[:, :, None] * sent[0] + 9 * across, np.tile(across, (3, 1))
    found = [screening.confidences(bias, x, sent, jnp.ones(3, bool)) for x in (kernel, -kernel)]
    assert_close(np.array(found), np.array([[-0.2, 0, 1.4], [1, 0.8, -0.6]]))


def test_only_an_update_that_its_steps_do_not_explain_is_shortened():
    lengths, steps = jnp.array([1.0, 1, 1, 50, 50, 900]), jnp.array([4, 4, 4, 100, 4, 0])
    assert_close(screening.restraints(lengths, steps), np.array([1, 1, 1, 1, 0.1, 1]))


def test_a_high_loss_excuses_a_long_update_up_to_a_point():
    length_ratios = jnp.array([1, 1, 1, 1, 20, 20, 20, 5000])
    losses = jnp.array([1.0, 1, 1, 1, 1, 2, 30, 1e6])
    expected = np.array([1, 1, 1, 1, 1 / 16, 1 / 8, 1 / 4, 1e-5])
    actual = screening.compute_length_discounts(length_ratios, losses, jnp.ones(8, bool), 1.0)
    assert_close(actual / expected, np.ones(8))


def test_the_length_limit_grows_with_the_loss_once_the_majority_has_fitted_its_data():
    # The last three: a rare client, a scaled update at the median loss, and inputs in other units.
    length_ratios = jnp.array([1, 1, 1, 1, 200, 50, 1e6])
    losses = jnp.array([0.01, 0.01, 0.01, 0.01, 2, 0.01, 1e4])
    expected = np.array([1, 1, 1, 1, 1, 0.1 * 0.1, 1e-3 * 1e-2])
    actual = screening.compute_length_discounts(length_ratios, losses, jnp.ones(7, bool), 2.0)
    assert_close(actual / expected, np.ones(7))


@given(st.lists(st.integers(0, 3), min_size=8, max_size=8))
def test_a_covering_cohort_holds_every_kind_once(others):
    kinds = np.array([*others, 0, 1, 2, 3])
    rows = jax.jit(even_cohort, static_argnums=2)(np.eye(4)[kinds] - 0.25, np.zeros(12), 4)
    assert sorted(kinds[rows]) == [0, 1, 2, 3]


def test_beyond_the_recent_clients_a_newcomer_takes_an_old_ones_place():
    ids, reading = (
        jnp.array([RECENT + 3, 7]),
        Reading(*jnp.ones((1, 2)), np.eye(2), [], *np.zeros((2, 2))),
    )
    estimates = after(Estimates.empty(1000, 2), ids, reading)
    assert estimates.records.positions.shape == (1000, WIDTH)
    assert set(estimates.recent.tolist()) == {*range(RECENT), RECENT + 3} - {3}


def test_components_keep_their_numbers_through_a_split():
    overlap = np.array([[9.0, 0, 0, 0], [0, 0, 6, 0], [3, 0, 0, 0], [0, 0, 0, 0]])
    for order in map(list, itertools.permutations(range(4))):
        heirs = jax.jit(succession)(overlap[order], np.array([True, False, True, False]))
        assert np.array(order)[heirs].tolist() == [0, 2, 1, 3]
