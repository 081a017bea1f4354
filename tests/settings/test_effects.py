"""Every option in the registry changes the program that is run, or is refused."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn

import fedfusion_jax as ff
from fedfusion_jax.core.types import Anatomy, Model
from fedfusion_jax.errors import resuming
from fedfusion_jax.evaluation.scoring import as_tested, own_models
from fedfusion_jax.settings.algorithms import build_algorithm, options_of
from fedfusion_jax.settings.registry import ALGORITHMS, PARTS, look_up
from tests.support import KEY, LAYER, blobs

pytestmark = pytest.mark.filterwarnings("ignore::fedfusion_jax.InputWarning")
DATA = blobs([4] * 8)
OTHER_VALUES = {
    **{"features": "mean", "clip": 1, "noise": 2, "epsilon": 2, "noise_seed": 1, "oversample": 1},
    **{"planned_rounds": 3, "keep": 0.5, "concurrency": 3, "deadline": 2, "over_select": 1.2},
    "delta": 1e-6,
}
SHARED = ["norm_stats=pooled", "freeze_round=3", "server_round=3", "smoothing=0.5", "buckets=2"]
SHARED += ["trainable=kernel", "local=kernel", "mu=0.5", "server_momentum=0.25", "compress=sign"]
SHARED += ["aggregator=krum,selected=2", "calibrate=head", "sampler=poisson", "target=balanced"]
DEPENDENT_OPTIONS = {"freeze_round", "server_round", "buckets"}  # each needs another option
REJECTED_OPTIONS = {
    "fedavg": DEPENDENT_OPTIONS,
    "scaffold": DEPENDENT_OPTIONS,
    "fedavgm": {"freeze_round", "buckets"},
    "fedbn": DEPENDENT_OPTIONS | {"norm_stats"},
    "median": {"freeze_round", "server_round", "aggregator"},
    "dp-fedavg": DEPENDENT_OPTIONS | {"aggregator", "calibrate", "norm_stats", "target"},
    "fedrep": DEPENDENT_OPTIONS | {"target"},
    "apfl": DEPENDENT_OPTIONS | {"target", "mu"},
    "ifca": DEPENDENT_OPTIONS | {"target"},
    "local": {option.partition("=")[0] for option in SHARED} - {"trainable", "mu", "sampler"},
    "centralized": DEPENDENT_OPTIONS | {"norm_stats", "local", "compress", "aggregator", "sampler"},
    "fedfusion-plus": {"buckets", "trainable"},
}
"""The `SHARED` options that raise, for one algorithm of each way of composing them."""


def predict(variables, x):
    centred = x - (variables["batch_stats"]["mean"] * variables["params"]["body"])[None]
    return centred @ variables["params"]["kernel"] + variables["params"]["bias"][None]


MODEL = Model(
    lambda key, x: {
        "params": {"kernel": jnp.ones((4, 3)), "bias": jnp.zeros(3), "body": jnp.ones(4)},
        "batch_stats": {"mean": jnp.zeros(4), "var": jnp.ones(4)},
    },
    lambda variables, x, mask, key, frozen: (
        predict(variables, x),
        {"batch_stats": {"mean": x[0], "var": x[1]}},
    ),
    predict,
    lambda outputs, y: outputs.sum(1),
    lambda x: Anatomy((LAYER,), (("params", "bias"), ("params", "kernel"))),
)


@functools.cache
def program(spec):
    """A hash of what the state after a round depends on, and the model that a client then has."""
    needed = {"concurrency": 2} if re.match("fedbuff|fedasync|.*=asynchronous", spec) else {}
    needed |= {"deadline": 1.0} if "timing=deadline" in spec else {}
    base = {"timing": ff.timing.asynchronous(2)} if "=discounted" in spec else {}
    algorithm = build_algorithm(spec, MODEL, optax.sgd(0.1), base, needed, rounds=5)

    def run(data):
        state, info = ff.make_round(algorithm, clients_per_round=6)(
            ff.init(KEY, algorithm, data), data
        )
        state = as_tested(algorithm, state, data)
        scores = own_models(algorithm, state, data).own_model(jnp.array(0))
        return jax.tree.leaves((state, scores, info.report.get("epsilon")))

    return hash(jax.jit(run).trace(DATA).lower().compiler_ir().operation.get_asm(binary=False))


def add_option(base, option):
    return f"{base}{',' if ':' in base else ':'}{option}"


def assert_has_an_effect(base, option):
    assert program(add_option(base, option)) != program(base), f"{option} does nothing to {base}"


def another_value(name, default):
    if name in OTHER_VALUES:
        return OTHER_VALUES[name]
    return {bool: not default, int: default + 1, float: default / 2 or 0.5}[type(default)]


NAMED = {name: look_up("algorithm", name, ALGORITHMS) for name in ALGORITHMS}
NAMED |= {f"fedavg:{s}={name}": look_up(s, name, PARTS[s]) for s in PARTS for name in PARTS[s]}


@pytest.mark.parametrize("base", NAMED)
def test_each_option_of_an_algorithm_or_a_part_has_an_effect(base):
    for name, default in options_of(NAMED[base]).items():
        spec = add_option(base, "epsilon=2") if name == "planned_rounds" else base
        assert_has_an_effect(spec, f"{name}={another_value(name, default)}")
    for option in SHARED if base in REJECTED_OPTIONS else ():
        if option.partition("=")[0] in REJECTED_OPTIONS[base]:
            with pytest.raises(ff.InputError):
                program(add_option(base, option))
        elif (base, option) != ("dp-fedavg", "sampler=poisson"):  # its default
            assert_has_an_effect(base, option)


def test_freeze_round_has_an_effect_on_frozen_statistics():
    assert_has_an_effect("fedavg:norm_stats=frozen", "freeze_round=3")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("fedavg:server_round=3", "neither"),
        ("fedavg:buckets=2", "leaves a sum as it is"),
        ("fedavg:norm_stats=pooled", "this model has none"),
        ("fedfusion-auto:client=fedprox,adjustment=2", "adjustment is an option of the client"),
        (
            "fedfusion-auto:aggregator=median,stiffness=3",
            "stiffness is an option of the aggregator",
        ),
        ("fedfusion-personal:server=fedadam,server_momentum=0.1", "server_momentum is an option"),
        ("centralized:norm_stats=local", "has no clients"),
    ],
)
def test_an_idle_option_is_refused_unless_a_run_has_begun_with_it(spec, cause):
    def start():
        algorithm = build_algorithm(spec, nn.Dense(3), optax.sgd(0.1), {})
        jax.eval_shape(lambda: ff.init(KEY, algorithm, DATA))

    with pytest.raises(ff.InputError, match=cause):
        start()
    with resuming(), pytest.warns(ff.InputWarning) as warned:
        start()
    assert cause in str(warned[0].message)


def test_mu_adds_to_the_client_that_an_algorithm_has():
    assert program("fedfusion-auto:domains=false,norm_stats=pooled,mu=0.1") == program(
        "fedfusion-auto:domains=false,norm_stats=pooled,client=logit-adjusted+fedprox,"
        "first_visit=false,mu=0.1"
    )
