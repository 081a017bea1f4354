import gc
import weakref

import jax
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy import stats

from fedfusion_jax.data import Dataset, federate, from_arrays, partition
from fedfusion_jax.errors import InputError

EQUAL = ["iid", "shards:2", "mixture:0.1", "longtail:20", "noise:0.1", "rotate:4"]
UNEQUAL = ["classes:2", "dirichlet:0.5", "dirichlet:0.5,balanced", "quantity:0.5"]
EVERY = [*EQUAL, *UNEQUAL, "groups:5,3,2", "natural"]


def labelled(counts, clients=10):
    y = np.repeat(np.arange(len(counts)), counts)
    y_test = np.repeat(np.arange(len(counts)), 20)
    rng = np.random.default_rng(0)
    x, x_test = (rng.integers(0, 256, (len(v), 3, 3, 1), np.uint8) for v in (y, y_test))
    return from_arrays(x, y, x_test, y_test, client=np.arange(len(y)) % clients)


BALANCED = labelled([1000] * 10)


def holdings(examples):
    index = np.asarray(examples.index)
    return [
        index[a : a + n]
        for a, n in zip(*jax.device_get((examples.start, examples.size)), strict=True)
    ]


def counts_of(*args, **kwargs):
    return np.asarray(federate(*args, **kwargs).label_counts)


def assert_consistent(data, dataset):
    for examples in (data.train, data.test):
        size = np.asarray(examples.size)
        assert sorted(examples.index.tolist()) == list(range(len(examples.y)))
        assert examples.start.tolist() == [size[:k].sum() for k in range(len(size))]
    counts = [np.bincount(dataset.y[r], minlength=dataset.classes) for r in holdings(data.train)]
    np.testing.assert_array_equal(data.label_counts, counts)


def get_possible_errors(name, supply, clients, size):
    """Return the messages with which `federate` may reject a split, under at least one seed."""
    smallest_totals = np.cumsum(sorted(supply))  # of the 1, 2, ... smallest classes
    is_possible = {"training examples": clients * (size or 1) > sum(supply)}
    if name in ("shards:2", "classes:2"):
        is_possible["at least 2 examples a client"] = (size or sum(supply) // clients) < 2
    if name == "classes:2":
        is_possible["gives class"] = clients > min(supply)
        drawn_count = min(max(clients, 2), len(supply))
        is_possible["classes drawn"] = clients * (size or 0) > smallest_totals[drawn_count - 1]
    if name == "groups:5,3,2":
        class_counts = map(len, np.array_split(supply, 3))
        is_possible["for a group"] = any(
            client_count * (size or 1) > smallest_totals[class_count - 1]
            for client_count, class_count in zip((5, 3, 2), class_counts, strict=True)
        )
    return [message for message, possible in is_possible.items() if possible]


@pytest.mark.parametrize("name", EVERY)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    supply=st.lists(st.integers(1, 60), min_size=3, max_size=6),
    clients=st.integers(1, 12),
    size=st.none() | st.integers(1, 12),
    seed=st.integers(0, 2**32),
)
def test_a_split_is_disjoint_and_exact_or_refused(name, supply, clients, size, seed):
    dataset = labelled(supply, clients)
    clients = partition.parse(name).clients(dataset) or clients
    try:
        data = federate(dataset, name, clients, size, seed)
    except InputError as error:
        possible_errors = get_possible_errors(name, supply, clients, size)
        assert any(message in str(error) for message in possible_errors), error
        return
    assert_consistent(data, dataset)
    sizes = np.asarray(data.train.size)
    if name in EQUAL:
        assert set(sizes) == {size or sum(supply) // clients}
    elif size:
        assert sizes.sum() == clients * size
    elif name == "groups:5,3,2":
        assert len(set(sizes)) == 1 and sizes[0] > 0
    elif name == "classes:2":
        assert sizes.sum() == np.array(supply)[np.asarray(data.label_counts).any(0)].sum()
    else:
        assert sizes.sum() == sum(supply)


@pytest.mark.parametrize("name", EVERY)
def test_the_seed_changes_the_split_but_no_shape(name):
    first, again, other = (federate(BALANCED, name, 10, 50, seed) for seed in (0, 0, 1))
    jax.tree.map(np.testing.assert_array_equal, first, again)
    assert jax.tree.map(jax.typeof, first) == jax.tree.map(jax.typeof, other)
    assert set(holdings(first.train)[0]) != set(holdings(other.train)[0])
    assert str(partition.parse(name)) == name


@pytest.mark.parametrize("name", [*EQUAL, *UNEQUAL, "dirichlet:1e-9", "mixture:1e-300"])
def test_thousands_of_clients_can_take_every_example(name):
    data = federate(BALANCED, name, 2000 if name == "classes:2" else 5000)
    assert np.asarray(data.label_counts).sum(0).tolist() == [1000] * 10


def test_groups_are_numbered_in_order_and_share_no_class():
    held = counts_of(BALANCED, partition.groups(5, 3, 2), examples_per_client=100) > 0
    sets = [frozenset(np.flatnonzero(row)) for row in held]
    assert sets == [sets[0]] * 5 + [sets[5]] * 3 + [sets[8]] * 2
    assert [len(sets[k]) for k in (0, 5, 8)] == [4, 3, 3]
    assert sets[0] | sets[5] | sets[8] == set(range(10))


def test_the_default_size_of_groups_is_the_same_for_every_seed():
    dataset = labelled([30, 60, 90, 120])
    sizes = {n for seed in range(8) for n in counts_of(dataset, "groups:3,1", seed=seed).sum(1)}
    assert sizes == {(30 + 60) // 3}


def test_shards_of_balanced_classes_are_pure():
    counts = counts_of(BALANCED, "shards:2", 50, 100)
    assert set(counts.ravel()) <= {0, 50, 100}
    assert ((counts > 0).sum(1) == 2).mean() > 0.7


@pytest.mark.parametrize("size", [None, 3, 40])
def test_classes_gives_exactly_that_many_in_even_shares(size):
    counts = counts_of(labelled([500, 300, 200, 100, 50]), "classes:3", 20, size)
    assert set((counts > 0).sum(1)) == {3}
    assert all(np.ptp(column[column > 0]) <= 1 for column in counts.T)


@pytest.mark.parametrize(
    ("name", "share", "marginal"),
    [
        ("dirichlet:0.5", lambda c: c[0, 0] / 1000, stats.beta(0.5, 1.5)),
        ("quantity:0.5", lambda c: c[0].sum() / 10_000, stats.beta(0.5, 1.5)),
    ],
)
def test_shares_follow_the_dirichlet_marginal(name, share, marginal):
    shares = [share(counts_of(BALANCED, name, 4, seed=seed)) for seed in range(200)]
    assert stats.kstest(shares, marginal.cdf).pvalue > 0.01


def test_label_mixes_have_the_stated_concentration():
    dataset = labelled([20_000] * 4)
    mixes = counts_of(dataset, "mixture:0.5", 500, 40) / 40
    assert mixes.var(0).mean() == pytest.approx(stats.dirichlet([0.5] * 4).var()[0], rel=0.1)
    expected = stats.dirichlet(3 * np.array([8, 4, 2, 1]) / 15)
    mixes = counts_of(dataset, "longtail:8", 500, 40) / 40
    np.testing.assert_allclose(mixes.mean(0), expected.mean(), atol=0.03)
    np.testing.assert_allclose(mixes.var(0), expected.var(), rtol=0.25)


@pytest.mark.parametrize("seed", range(5))
def test_balanced_dirichlet_stops_feeding_a_full_client(seed):
    def fed_when_full(name):
        counts = counts_of(BALANCED, name, 10, seed=seed)
        return counts[:, 1:][counts.cumsum(1)[:, :-1] >= 1000].sum()

    assert fed_when_full("dirichlet:0.5,balanced") == 0 < fed_when_full("dirichlet:0.5")


@pytest.mark.parametrize("alpha", [1e-300, 1e-3, 0.1, 1, 1e4, 1e300])
def test_a_class_that_runs_out_leaves_exact_sizes(alpha):
    dataset = labelled([95, 5])
    for seed in range(10):
        data = federate(dataset, partition.mixture(alpha), 2, 50, seed)
        assert data.train.size.tolist() == [50, 50]
        assert_consistent(data, dataset)


@pytest.mark.parametrize("factory", [partition.dirichlet, partition.mixture])
def test_a_large_concentration_is_nearly_uniform(factory):
    for seed in range(10):
        assert np.abs(counts_of(BALANCED, factory(10_000), 10, seed=seed) - 100).max() <= 10


@pytest.mark.parametrize("name", [*EQUAL, *UNEQUAL, "groups:10,10", "natural"])
def test_an_impossible_split_names_the_numbers(name):
    with pytest.raises(InputError, match=r"20 clients with 10 examples .* 200, .* has 100"):
        federate(labelled([50, 50], clients=20), name, 20, 10)


def test_noise_grows_with_the_client_and_spares_the_test_set():
    data = federate(BALANCED, "noise:0.2", 4)
    added = np.asarray(data.train.x) - BALANCED.x / 255
    deviations = [added[rows].std() for rows in holdings(data.train)]
    np.testing.assert_allclose(deviations, [0.05, 0.1, 0.15, 0.2], rtol=0.03)
    np.testing.assert_array_equal(data.test.x, BALANCED.x_test)


def test_training_and_test_images_turn_with_their_owner():
    data = federate(BALANCED, "rotate:4", 6)
    for examples, x in ((data.train, BALANCED.x), (data.test, BALANCED.x_test)):
        for client, rows in enumerate(holdings(examples)):
            expected = np.rot90(x[rows], client, (1, 2))
            np.testing.assert_array_equal(np.asarray(examples.x)[rows], expected)


def test_other_angles_turn_the_same_way():
    x = np.zeros((16, 21, 21, 1), np.float32)
    x[:, 10, 17] = 1
    data = federate(from_arrays(x, [0, 1] * 8, x, [0, 1] * 8), "rotate:8", 8)
    image = np.asarray(data.train.x)[holdings(data.train)[1][0], ..., 0]
    assert np.unravel_index(image.argmax(), image.shape) == (5, 15)  # 7 pixels at 45 degrees


def test_test_examples_follow_the_training_counts():
    data = federate(BALANCED, "dirichlet:0.3", 7)
    held = [np.bincount(BALANCED.y_test[rows], minlength=10) for rows in holdings(data.test)]
    assert np.abs(held - np.asarray(data.label_counts) * 20 / 1000).max() < 1
    lone = federate(BALANCED, "classes:1", 2)
    assert (lone.test.size.tolist(), len(lone.test.y)) == ([20, 20], 200)


def test_natural_follows_the_client_columns():
    dataset = from_arrays(
        np.zeros(4), [0, 1, 0, 1], np.zeros(3), [0, 0, 1], list("baab"), ["b", "stranger", "b"]
    )
    data = federate(dataset, "natural")
    assert [set(rows) for rows in holdings(data.train)] == [{1, 2}, {0, 3}, set()]
    assert [set(rows) for rows in holdings(data.test)] == [set(), {0, 2}, {1}]
    assert (dataset.unseen_clients, data.unseen.tolist()) == (("stranger",), [False, True, False])


def test_one_device_copy_lasts_as_long_as_its_data_set():
    dataset = labelled([20, 20])
    jax.jit(lambda d=dataset: federate(d, "iid", 2).train.x.sum())()  # must not cache a tracer
    first, second = federate(dataset, "iid", 2), federate(dataset, "shards:2", 4, seed=1)
    assert first.train.x is second.train.x and first.test.x is second.test.x
    first.train.x.delete()
    np.testing.assert_array_equal(federate(dataset, "iid", 2).train.x, dataset.x)
    copy = weakref.ref(first.test.x)
    del dataset, first, second
    jax.clear_caches()
    gc.collect()
    assert copy() is None


def test_a_class_without_training_examples_is_never_dealt():
    y = np.array([0, 2] * 20, np.int32)
    x = np.zeros((40, 2, 2, 1), np.float32)
    dataset = Dataset(x, y, x[:3], np.arange(3, dtype=np.int32), ("a", "b", "c"))
    for name in [*EQUAL, *UNEQUAL, "groups:2,2"]:
        assert counts_of(dataset, name, 4).sum(0).tolist() == [20, 0, 20]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dirichelt:0.5", {}, "Did you mean dirichlet"),
        ("dirichlet:0,5", {}, "Write it like dirichlet:0.5"),
        ("dirichlet:nan", {}, "above 0"),
        ("mixture:0", {}, "above 0"),
        ("iid:3", {}, "Write it like iid"),
        ("shards:1.5", {}, "whole number"),
        ("groups", {}, "each group's number"),
        ("groups:3,0", {}, "at least 1"),
        ("longtail:0.5", {}, "at least 1"),
        ("iid", {}, "needs a number of clients"),
        ("iid", {"clients": 0}, "at least 1"),
        ("iid", {"clients": 101}, "more than the 100"),
        ("iid", {"clients": 2, "seed": -1}, "seed"),
        ("groups:2,2", {"clients": 5}, "has 4 clients, not 5"),
        ("groups:1,1,1", {}, "only 2 classes"),
        ("groups:3,1", {"examples_per_client": 20}, "at most 16 examples"),
        ("classes:3", {"clients": 2}, "only 2 classes"),
        ("shards:3", {"clients": 50}, "at least 3 examples"),
        ("natural", {}, "needs client ids"),
        ("rotate:4", {"clients": 2}, "needs images"),
    ],
)
def test_bad_requests_are_explained(name, options, message):
    dataset = from_arrays(np.zeros(100), [0, 1] * 50, np.zeros(2), [0, 1])
    with pytest.raises(InputError, match=message):
        federate(dataset, name, **options)


def marked_images():
    """2 × 2 images with one bright corner, which shows how each was turned."""
    x, y = np.zeros((480, 2, 2, 1), np.uint8), np.arange(480) % 4
    x[:, 0, 0] = 1
    return from_arrays(x[:400], y[:400], x[400:], y[400:])


@pytest.mark.parametrize("first", ["", "mixture:0.05+"])
def test_unequal_rotations_are_equal_in_the_test_set(first):
    data = federate(marked_images(), f"{first}rotate:5,2,1,1", examples_per_client=10, seed=3)
    corners = [0] * 5 + [2] * 2 + [3, 1]  # anticlockwise, in row-major order
    for examples in (data.train, data.test):
        bright = np.asarray(examples.x).reshape(-1, 4).argmax(1)
        assert [set(bright[rows]) for rows in holdings(examples)] == [{c} for c in corners]
    assert np.bincount(bright * 4 + data.test.y).tolist() == [5] * 16
    assert ((np.asarray(data.label_counts) == 0).mean() > 0.4) == bool(first)


def test_each_group_relabels_its_training_and_test_examples_alike():
    y = np.arange(400) % 4
    data = federate(from_arrays(y[:300], y[:300], y[300:], y[300:]), "relabel:3,2,1", seed=1)
    maps = [
        [
            tuple(sorted(set(zip(part.x[rows, 0].tolist(), part.y[rows].tolist(), strict=True))))
            for rows in holdings(part)
        ]
        for part in (data.train, data.test)
    ]
    assert maps[0] == maps[1] and maps[0][0] == ((0, 0), (1, 1), (2, 2), (3, 3))
    assert [maps[0].index(own) for own in maps[0]] == [0, 0, 0, 3, 3, 5]
    counts = [np.bincount(data.train.y[rows]) for rows in holdings(data.train)]
    np.testing.assert_array_equal(data.label_counts, counts)


def test_sites_are_split_into_clients_that_keep_their_sites_test_examples():
    site = np.repeat([0, 1], [50, 100])
    dataset = from_arrays(site, np.arange(150) % 2, client=np.array(["b", "a"])[site])
    data, rule = federate(dataset, "natural:3,2"), partition.parse("natural:3,2")
    assert sorted(data.train.size.tolist()) == [20, 20, 26, 27, 27]
    for part in (data.train, data.test):
        assert [set(part.x[rows, 0].tolist()) for rows in holdings(part)] == [{1}] * 3 + [{0}] * 2
    assert rule.names(dataset)[2:4] == [("a-3", "a"), ("b-1", "b")]
    assert federate(dataset, rule, examples_per_client=7).train.size.tolist() == [7] * 5
    with pytest.raises(InputError, match="each of the 2 sites: 'a', 'b'"):
        federate(dataset, "natural:3,2,1")


@pytest.mark.parametrize(
    ("text", "message"),
    [("rotate:4+iid", "must only deal"), ("groups:2,1+rotate:2,2", "Make them agree")],
)
def test_partitions_that_cannot_be_joined_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        federate(marked_images(), text)
