import optax
import pytest

import fedfusion_jax as ff
from fedfusion_jax.migrations import settings_1
from fedfusion_jax.settings import specs
from fedfusion_jax.settings.algorithms import build_algorithm
from fedfusion_jax.settings.grid import expand
from tests.support import BOWL


def resolved(spec, stored=None):
    return build_algorithm(spec, BOWL, optax.sgd(0.1), {}, stored).options


def test_the_options_of_an_algorithm_and_of_its_parts_are_all_resolved():
    assert resolved("krum:selected=2,server=fedadam,mu=0.5,norm_stats=frozen") == {
        **{"byzantine": 1, "selected": 2, "server_lr": 0.01, "bias_correction": True, "mu": 0.5},
        **{
            "norm_stats": "frozen",
            "freeze_round": 10,
            "server_round": 1,
            "smoothing": "none",
            "target": "none",
        },
    }


@pytest.mark.parametrize(
    ("spec", "former_defaults"),
    [
        (
            "fedfusion-plus:norm_stats=pooled",
            {"server_momentum": 0.9, "server_lr": 0.5, "server_round": 5, "smoothing": 0.7},
        ),
        ("fedfusion_plus:server=fedavgm,freeze_round=3", {}),
        ("fedbn", {}),
    ],
)
def test_stored_options_replace_the_defaults_and_agree_with_those_of_format_1(
    spec, former_defaults
):
    stored = settings_1.upgraded({"algorithm": [spec]})["options"][spec]
    resumed = resolved(spec, stored)
    assert stored.items() <= resumed.items()
    assert resumed == resolved(spec) | former_defaults
    assert resolved(spec, stored | {"smoothing": 0.25}) == resumed | {"smoothing": 0.25}


def test_parts_are_joined_by_plus_signs_that_are_not_in_a_path():
    chosen = specs.chosen_parts({"client": "fedprox+c++/a.py:b+scaffold"}, [])
    assert chosen == {"client": ["fedprox", "c++/a.py:b", "scaffold"]}
    with pytest.raises(ff.InputError, match="Give one aggregator"):
        resolved("fedavg:aggregator=median+krum")


def test_a_switch_is_true_or_false_in_the_usual_words():
    words = {"no": False, "False": False, "0": False, "on": True, "true": True}
    assert {word: resolved(f"apfl:adaptive={word}")["adaptive"] for word in words} == words
    with pytest.raises(ff.InputError, match="adaptive must be true or false, not 2"):
        resolved("apfl:adaptive=2")


def test_an_option_without_its_part_names_the_part():
    with pytest.raises(ff.InputError, match="It goes with compress=quantize"):
        resolved("fedavg:bits=2")


def test_an_option_that_is_both_typed_and_stored_is_refused():
    with pytest.raises(ff.InputError, match="mu is given both"):
        expand({"options": {"fedprox:mu=1": {"mu": 2}}})
