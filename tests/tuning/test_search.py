"""Ranges, proposals and stops, without any training."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

import fedfusion_jax as ff
from fedfusion_jax.errors import require_range
from fedfusion_jax.settings.building import algorithm_for
from fedfusion_jax.settings.config import Config
from fedfusion_jax.tuning import ranges, search
from fedfusion_jax.tuning.search import COMPLETE, DIVERGED, Trial
from tests.support import BOWL

RANGES = {
    "lr": FloatDistribution(0.001, 0.1, log=True),
    "momentum": FloatDistribution(0, 0.9),
    "norm_stats": CategoricalDistribution(["average", "pooled"]),
}


def check(values):
    require_range("momentum", values.get("momentum", 0), 0, 1)


def first_ranges(spec, **given):
    def build(values):
        return algorithm_for(Config(options={spec: values}), spec, BOWL)

    return ranges.first_ranges(spec, given, 0.01, build)


def test_parts_declare_ranges_and_a_typed_option_is_fixed():
    assert list(first_ranges("fedavg")) == ["lr"]
    assert list(first_ranges("fedavg:client=fedprox,server=fedavgm,server_lr=1,lr=0.1")) == [
        "server_momentum",
        "mu",
    ]
    found = first_ranges("finetune", epochs=[1, 8], lr=[], smoothing=[0, 0.5, 0.9])
    assert found == {
        "epochs": IntDistribution(1, 8, log=True),
        "smoothing": CategoricalDistribution([0, 0.5, 0.9]),
    }
    with pytest.raises(ff.InputError, match="no argument 'mue'"):
        ff.tunable(mue=(0, 1))(lambda mu=0.1: None)


def test_the_first_trials_are_the_usual_values_and_an_even_spread():
    first, *others = search.spread(
        RANGES, {"lr": 0.01, "momentum": 0.99, "norm_stats": "pooled"}, 4
    )
    assert first == {"lr": 0.01, "momentum": 0.9, "norm_stats": "pooled"}
    assert sorted(x["lr"] for x in others) == [
        0.00178,
        0.0178,
        0.0562,
    ]  # 10 ** (−3 + 2 (i + ½) / 4)
    assert sorted(x["norm_stats"] for x in others) == ["average", "average", "pooled"]


def test_the_best_quarter_of_all_so_far_goes_on():
    earlier = [Trial({}, [score]) for score in (1, 2, 3, 4, 5, 6, 7, 9)]
    earlier.append(Trial({}, [99], state=DIVERGED))
    batch = [Trial({}, [10]), Trial({}, [6.5]), Trial({}, [8]), Trial({}, state=DIVERGED)]
    assert search.promoted(batch, earlier, 0, 1) == [True, False, True, False]
    assert search.promoted(batch, [], 0, -1) == [False, True, True, False]


def test_a_winner_has_come_to_the_end():
    trials = [Trial({}, [0.9]), Trial({}, [0.1, 0.5], state=COMPLETE), Trial({}, [1], {}, DIVERGED)]
    assert search.best(trials, 1) == 1 and search.best(trials[2:], 1) is None


def test_only_an_edge_that_can_move_is_widened():
    winner = {"lr": 0.09, "momentum": 0.89, "norm_stats": "average"}
    assert ranges.edges(RANGES, winner, check) == {"lr": "high"}
    assert ranges.edges(RANGES, winner | {"lr": 0.01, "momentum": 0}, check) == {}
    assert ranges.edges(RANGES, None, check) == {"lr": "low"}
    wider = ranges.widened(RANGES, {("lr", "high"), ("momentum", "high"), ("mu", "low")}, check)
    assert wider == RANGES | {"lr": FloatDistribution(0.001, 1, log=True)}


@given(low=st.floats(1e-6, 1), factor=st.floats(1.01, 1e4), count=st.integers(1, 9))
def test_every_trial_lies_in_its_range(low, factor, count):
    own = {"lr": FloatDistribution(low, low * factor, log=True)}
    assert all(low <= x["lr"] <= low * factor for x in search.spread(own, {"lr": 0.01}, count))


@pytest.mark.parametrize("sign", [1, -1])
def test_proposals_repeat_and_gather_round_the_best(sign):
    own = {"lr": FloatDistribution(1e-4, 1, log=True)}
    done = [
        Trial(x, [-sign * abs(np.log10(x["lr"]) + 3)], state=COMPLETE)
        for x in search.spread(own, {"lr": 0.01}, 16)
    ]
    proposed = search.propose(own, done, 4, sign)
    assert proposed == search.propose(own, done, 4, sign)
    assert all(2e-4 < x["lr"] < 5e-3 for x in proposed)
