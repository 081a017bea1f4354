import numpy as np
import pytest

import fedfusion_jax as ff

DIGITS = ff.load("digits")


def profiles(spec, partition="iid", clients=3, seed=0):
    return ff.federate(DIGITS, partition, clients, seed=seed, profiles=spec).profiles


def test_lognormal_clients_are_slow_in_everything_by_one_factor():
    found = profiles("lognormal:sigma=0.5,dropout=0.1,up=1000", clients=1000)
    slowness = np.log(found.seconds_per_example / 0.01)
    assert (slowness.mean(), slowness.std()) == pytest.approx((0, 0.5), abs=0.04)
    np.testing.assert_allclose(found.up * np.exp(slowness), 1000, 1e-5)
    assert (found.dropout == 0.1).all()
    assert not np.array_equal(*(profiles("lognormal", seed=seed).up for seed in (0, 1)))


@pytest.mark.parametrize("partition", ["groups:2,1", "relabel:2,1", "iid+rotate:2,1"])
def test_groups_follow_the_partitions(partition):
    found = profiles("groups:1,5,seconds_per_example=2", partition)
    assert found.seconds_per_example.tolist() == [2, 2, 10]


@pytest.mark.parametrize(
    "text",
    [
        "seconds_per_example,dropout\n0.5,0\n2,0.25\n4,0\n",
        "Client;Seconds per example;Dropout\r\n2;4;0\r\n0;0,5;0\r\n7;9;0\r\n1;2;25%\r\n",
    ],
)
def test_a_tables_rows_go_by_name_or_in_order(text, tmp_path):
    (path := tmp_path / "devices.csv").write_text(text)
    found = profiles(path)
    assert (found.seconds_per_example.tolist(), found.dropout.tolist()) == (
        [0.5, 2, 4],
        [0, 0.25, 0],
    )


def test_other_clients_draw_their_rows(tmp_path):
    (path := tmp_path / "devices.csv").write_text("seconds_per_example,up\n1,10\n2,20\n")
    found = profiles(path, clients=100)
    assert set(found.up.tolist()) == {10, 20} and (found.up == 10 * found.seconds_per_example).all()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("lognormal:sgima=1", "Did you mean sigma"),
        ("lognormal:1", "Name each number"),
        ("equal:dropout=1", "below 1"),
        ("groups:1,5", "has no groups"),
        ("log-normal", "name no file"),
        ("seconds_per_example\n1\n-2\n3\n", "line 3"),
        ("client,seconds_per_example\n0,1\n1,1\n", "no row for the client '2'"),
        ("client,seconds_per_example\n0,1\n0,2\n", "two rows"),
    ],
)
def test_a_mistake_is_named(spec, message, tmp_path):
    (path := tmp_path / "devices.csv").write_text(spec)
    with pytest.raises(ff.InputError, match=message):
        profiles(path if "\n" in spec else spec)
