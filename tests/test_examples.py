"""The examples of parts are short, use public names alone, and run everywhere."""

import ast
import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax.flatten_util import ravel_pytree

import fedfusion_jax as ff
from fedfusion_jax.core.trees import take
from fedfusion_jax.runs.results import read_run
from tests.engine.launching import run
from tests.support import BOWL, KEY, SLOPE, Tiny, assert_close, blobs, constants, play

FOLDER = Path(__file__).parent.parent / "examples"
EXAMPLES = {  # the function, its stage, and what it reports
    "logit_adjustment": ("rule", "client", "train_loss"),
    "fedsam": ("client", "client", "train_loss"),
    "fedntd": ("client", "client", "train_loss"),
    "ditto": ("client", "client", "personal_loss"),
    "top_k": ("uplink", "uplink", "owed_norm"),
    "power_of_choice": ("sampler", "sampler", "highest_loss"),
}
SGD = optax.sgd(0.1)


def part(name, **options):
    function, option, *_ = EXAMPLES[name]
    return {option: runpy.run_path(FOLDER / f"{name}.py")[function](**options)}


def typed(name):
    return f"{EXAMPLES[name][1]}={FOLDER / name}.py:{EXAMPLES[name][0]}"


@pytest.mark.parametrize("name", [*EXAMPLES, "fedproto"])
def test_an_example_is_short_and_uses_public_names(name):
    text = (FOLDER / f"{name}.py").read_text()
    assert (
        len(text.splitlines()) <= (40 if name == "fedproto" else 30)
        and text.count("fedfusion_jax") == 1
    )
    attributes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute)]
    assert {a.attr for a in attributes if getattr(a.value, "id", "") == "ff"} <= set(ff.__all__)
    assert all(a.attr == "_replace" or not a.attr.startswith("_") for a in attributes)


@pytest.mark.parametrize("name", ["logit_adjustment", "ditto", "top_k", "power_of_choice"])
def test_an_example_of_each_stage_runs_under_jit_and_vmap(name):
    algorithm, data = ff.fedavg(Tiny(), SGD, batch_size=4, **part(name)), blobs([9, 1, 14, 0, 7])
    state, info = play(algorithm, data, rounds=2, clients_per_round=2)

    def train(key):
        return ff.simulate(algorithm, ff.init(key, algorithm, data), data, 2, clients_per_round=2)

    states, history = jax.vmap(train)(jax.numpy.stack([KEY, jax.random.key(1)]))
    assert_close(take(states, 0), state, 1e-4)
    assert_close(getattr(history, EXAMPLES[name][2])[0, -1], getattr(info, EXAMPLES[name][2]), 1e-4)


def test_the_examples_run_together_from_the_command_line_and_resume(tmp_path):
    rule, sam, ntd, ditto, top_k, sampler = map(typed, EXAMPLES)
    others = "+".join(client.partition("=")[2] for client in (sam, ntd, ditto))
    spec = f"fedavg:{rule}+{others},{top_k},keep=0.2,{sampler}"
    flags = f"--model linear --clients-per-round 2 --algorithm {spec}"
    assert run(tmp_path / "whole", flags) == 0
    assert run(tmp_path / "halves", f"{flags} --rounds 2") == 0
    assert run(tmp_path / "halves", f"{flags} --resume") == 0
    whole, halves = (read_run(tmp_path / name) for name in ("whole", "halves"))
    np.testing.assert_equal(halves.records[0].history, whole.records[0].history)
    assert {"strength": 1.0, "pull": 0.1}.items() <= whole.config["options"][spec].items()


def test_logit_adjustment_trains_on_logits_shifted_by_the_clients_own_counts():
    data, module = blobs([7, 12]), Tiny(0.0)
    algorithm = ff.fedavg(module, SGD, local_epochs=1, **part("logit_adjustment"))
    variables, losses = ff.init(KEY, algorithm, data).variables, []
    for rows in (slice(7), slice(7, 19)):
        logits, _ = module.apply(variables, data.train.x[rows], True, mutable=True)
        shifted = logits + np.log(np.bincount(data.train.y[rows], minlength=3) + 1)[None]
        losses += list(optax.softmax_cross_entropy_with_integer_labels(shifted, data.train.y[rows]))
    assert_close(play(algorithm, data)[1].train_loss, np.mean(losses))


def test_ditto_pulls_each_personal_model_towards_the_global_one():
    targets, shared, personal = np.array([1.0, -3.0]), 0.0, np.zeros(2)
    for _ in range(3):
        personal -= 0.1 * (personal - targets + 0.5 * (personal - shared))
        shared -= 0.1 * (shared - targets.mean())
    algorithm = ff.fedavg(BOWL, SGD, local_epochs=1, **part("ditto", pull=0.5))
    state, _ = play(algorithm, constants(targets, [2, 2]), rounds=3)
    assert_close(state.clients["client"]["params"]["w"][:, 0], personal)
    assert_close(state.variables["params"]["w"][0], shared)


def test_top_k_sends_later_what_it_held_back():
    algorithm = ff.fedavg(SLOPE, optax.sgd(1.0), local_epochs=1, **part("top_k", keep=0.5))
    state, info = play(algorithm, constants([[-3, -2]], [1]), rounds=2)
    assert_close((state.variables["params"]["w"], info.owed_norm), (np.array([3, 4]), 3))


def test_a_message_passes_an_uplink_that_does_not_code_it_whole_and_is_counted():
    algorithm = ff.scaffold(SLOPE, SGD, **part("top_k", keep=0.25))
    state, info = play(algorithm, constants([[4, 3, 2, 1]], [1]))
    assert_close(state.server["server"]["client"]["w"], np.array([4, 3, 2, 1]))
    assert info.bytes_up == 8 + 16


def test_power_of_choice_takes_the_clients_with_the_highest_losses():
    algorithm = ff.fedavg(BOWL, SGD, **part("power_of_choice"))
    _, info = play(algorithm, constants([1, -5, 2, 4], [40, 2, 3, 35]), clients_per_round=2)
    assert (info.clients.tolist(), info.highest_loss) == ([1, 3], 12.5)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3, name="output")(jnp.tanh(nn.Dense(4, name="body")(x)))


DATA, ROWS = blobs([7, 7]), (slice(7), slice(7, 14))


def layer(params, name, x):
    return x @ params[name]["kernel"] + params[name]["bias"][None]


def hidden(params, x):
    return jnp.tanh(layer(params, "body", x))


def entropy(params, x, y):
    return -jax.nn.log_softmax(layer(params, "output", hidden(params, x)))[
        np.arange(len(y)), y
    ].mean()


def two_steps(params, gradient, rows):
    for _ in range(2):
        grads = gradient(params, DATA.train.x[rows], DATA.train.y[rows])
        params = jax.tree.map(lambda w, g: w - 0.1 * g, params, grads)
    return params


def check_against_a_loop(algorithm, gradient):
    """`gradient(sent, params, x, y)` is the method's, in two rounds of FedAvg."""
    model, gradient = ff.init(KEY, algorithm, DATA).variables["params"], jax.jit(gradient)
    for _ in range(2):
        own = (two_steps(model, functools.partial(gradient, model), rows) for rows in ROWS)
        model = jax.tree.map(lambda a, b: (a + b) / 2, *own)
    assert_close(play(algorithm, DATA, 2)[0].variables["params"], model)


def test_fedsam_follows_a_plain_loop():
    def gradient(sent, params, x, y):
        flat, unflatten = ravel_pytree(params)
        slope = jax.grad(lambda flat: entropy(unflatten(flat), x, y))
        return unflatten(slope(flat + 0.5 * slope(flat) / jnp.linalg.norm(slope(flat))))

    check_against_a_loop(ff.fedavg(Net(), SGD, **part("fedsam", rho=0.5)), gradient)


def test_fedntd_follows_a_plain_loop():
    def loss(sent, params, x, y):
        others = (y[:, None] + jnp.array([[1, 2]])) % 3
        teacher, student = (
            jax.nn.softmax(jnp.take_along_axis(layer(w, "output", hidden(w, x)), others, 1) / 2)
            for w in (sent, params)
        )
        return entropy(params, x, y) + 3 * 2**2 * (teacher * jnp.log(teacher / student)).sum() / 7

    check_against_a_loop(ff.fedavg(Net(), SGD, **part("fedntd", beta=3, tau=2)), jax.grad(loss, 1))


def test_fedproto_follows_a_plain_loop_and_sends_only_class_means():
    @jax.jit
    @functools.partial(jax.grad, argnums=2)
    def gradient(strength, means, params, x, y):
        return entropy(params, x, y) + strength * jnp.square(hidden(params, x) - means[y]).mean()

    algorithm = runpy.run_path(FOLDER / "fedproto.py")["fedproto"](Net(), SGD, strength=2.0)
    own, means = [ff.init(KEY, algorithm, DATA).variables["params"]] * 2, np.zeros((3, 4))
    for strength in (0, 2, 2):
        own = [
            two_steps(own[k], functools.partial(gradient, strength, means), ROWS[k]) for k in (0, 1)
        ]
        held = [(hidden(own[k], DATA.train.x[ROWS[k]]), DATA.train.y[ROWS[k]]) for k in (0, 1)]
        each = [[x[y == label].mean(0) for x, y in held if label in y] for label in range(3)]
        means = np.array([np.mean(rows, 0) for rows in each])
    state, info = play(algorithm, DATA, 3)
    assert_close(state.server["server"]["client"]["1"], means)
    assert_close(state.variables, ff.init(KEY, algorithm, DATA).variables, 0)
    losses = [entropy(own[k], DATA.test.x[ROWS[k]], DATA.test.y[ROWS[k]]) for k in (0, 1)]
    assert_close(ff.evaluate_clients(algorithm, state, DATA)["loss"], np.array(losses))
    assert (info.bytes_down, info.bytes_up) == (2 * 48, 2 * (48 + 12))
