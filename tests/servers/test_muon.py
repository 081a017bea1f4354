import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, strategies as st

import fedfusion_jax as ff
from fedfusion_jax.core.types import Anatomy, Setup
from fedfusion_jax.servers.muon import orthogonalised
from tests.support import KEY, REPORTER, Tiny, assert_close, blobs, constants

SHAPES = {"conv": (2, 3, 4), "adapter": (5, 2), "scale": (4,), "kernel": (4, 3), "bias": (3,)}
ANATOMY = Anatomy(output_layer=(("params", "bias"), ("params", "kernel")))
ORTHOGONALISED, UPDATE = jax.jit(orthogonalised), jax.jit(ff.servers.muon(0.5, 0.3).update)


def drawn(rng):
    return {name: rng.normal(size=shape).astype("f") for name, shape in SHAPES.items()}


def by_svd(matrix):
    """Newton–Schulz applies its polynomial to each singular value."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@given(st.integers(0, 10**6), st.sampled_from([1e-9, 1, 1e9]))
def test_singular_values_come_near_1_at_any_scale(seed, scale):
    matrix = np.random.default_rng(seed).normal(size=(12, 4)) * np.array([1, 1, 0.3, 0.05])
    found = ORTHOGONALISED(scale * matrix)
    assert_close(found, by_svd(matrix), 1e-3)
    assert np.abs(np.linalg.svd(found, compute_uv=False) - 1).max() < 0.35


@pytest.mark.parametrize("pretrained", [False, True])
def test_the_step_follows_a_plain_loop(pretrained):
    rng = np.random.default_rng(0)
    params = drawn(rng) | {"adapter": np.zeros((5, 2), "f")}
    state = ff.servers.muon().init(Setup({"params": params}, ANATOMY, 1, pretrained=pretrained))
    norms = {"conv": np.linalg.norm(params["conv"]), "adapter": (2 / 3) ** 0.5}
    momenta, squares = dict.fromkeys(SHAPES, 0), dict.fromkeys(SHAPES, 0)
    for number, scale in enumerate([1, 1e-3, 10], 1):
        grads = {name: scale * x for name, x in drawn(rng).items()}
        updates, state = UPDATE(grads, state, params)
        length = sum(np.square(x).sum() for x in grads.values()) ** 0.5
        for name, grad in grads.items():
            momenta[name] = (momenta[name] + grad / length) / 2
            squares[name] = 0.99 * squares[name] + 0.01 * (grad / length) ** 2
            step = (momenta[name] + grad / length) / 2
            if name in norms:
                step = by_svd(step.reshape(-1, step.shape[-1])).reshape(step.shape)
                step *= norms[name] / np.linalg.norm(step)
            else:
                step *= 0.1 / ((squares[name] / (1 - 0.99**number)) ** 0.5 + 1e-3 / 53**0.5)
            step *= 0.1 if pretrained and name not in ("kernel", "bias") else 1
            assert_close(updates[name], -grad - 0.3 / (2 * (number + 8)) ** 0.5 * step, 1e-4)
        params = optax.apply_updates(params, updates)


def test_no_update_makes_no_step():
    params = drawn(np.random.default_rng(0))
    state = ff.servers.muon().init(Setup({"params": params}, ANATOMY, 1))
    zeros = jax.tree.map(np.zeros_like, params)
    assert_close(UPDATE(zeros, state, params)[0], zeros)


def test_a_model_given_to_init_counts_as_pretrained():
    algorithm, data = ff.fedavg(Tiny(), optax.sgd(0.1), server=ff.servers.muon()), blobs([4, 4])

    def careful():
        fresh = ff.init(KEY, algorithm, data)
        states = fresh, ff.init(KEY, algorithm, data, fresh.variables)
        return [x.server["server"]["optimizer"]["careful"]["odd"]["scale"] for x in states]

    assert jnp.array(jax.jit(careful)()).tolist() == [False, True]


def test_under_muon_the_smoothing_grows_and_takes_in_the_statistics():
    server = ff.servers.muon(server_lr=0)
    algorithm = ff.fedavg(REPORTER, optax.sgd(1.0), local_epochs=1, server=server, smoothing=0.25)
    one_round, mean = jax.jit(ff.make_round(algorithm)), 0
    state = ff.init(KEY, algorithm, constants([[0, 1]], [2]))
    for number, fresh in enumerate([1, 8 / 9, 8 / 10, 0.75, 0.75], 1):
        state, _ = one_round(state, constants([[number, 1]], [2]))
        mean += fresh * (number - mean)
        assert_close(state.variables["batch_stats"]["mean"][0], mean)
        assert_close(state.variables["params"]["w"][1], -mean)
