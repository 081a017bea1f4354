import numpy as np
import pytest

import fedfusion_jax as ff
from fedfusion_jax.settings.attacks import build_attack


def test_an_attack_takes_its_options_and_none_is_the_control():
    attack = build_attack("Sign_Flip:scale=3", 2)
    assert attack.attackers == 2 and attack.forge(np.ones(1), None) == -3
    assert build_attack("none", 2) is None and build_attack(None, None) is None


@pytest.mark.parametrize(
    ("spec", "attackers", "message"),
    [
        ("noise", None, "with --attackers"),
        (None, 2, "with --attackers"),
        ("signflip", 2, "Did you mean sign-flip"),
        ("noise:scael=2", 2, "Did you mean scale"),
        ("noise:scale=big", 2, "--attack noise:scale=big: scale must be a number"),
    ],
)
def test_a_mistake_is_named(spec, attackers, message):
    with pytest.raises(ff.InputError, match=message):
        build_attack(spec, attackers)
