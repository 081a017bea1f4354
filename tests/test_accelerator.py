"""An accelerator's program against a CPU's. Without an accelerator, the CPU runs both."""

import jax
import numpy as np
import optax
import pytest

import fedfusion_jax as ff
from fedfusion_jax.fusion import fusion_weights
from tests.support import KEY, assert_close, federation, play

ACCELERATOR = "gpu" if jax.default_backend() == "cpu" else jax.default_backend()


def on_both(function, monkeypatch):
    for backend, device in ((ACCELERATOR, jax.devices()[0]), ("cpu", jax.devices("cpu")[0])):
        monkeypatch.setattr(jax, "default_backend", lambda backend=backend: backend)
        with jax.default_device(device), jax.default_matmul_precision("highest"):
            result = jax.device_get(function())
        yield result


def test_two_rounds_of_cnn_agree(monkeypatch):
    def train():
        rng = np.random.default_rng(0)
        x, y = rng.normal(size=(40, 8, 8, 1)).astype("f"), rng.integers(3, size=40)
        algorithm = ff.fedavg(ff.models.CNN(3), optax.sgd(0.01, 0.9), batch_size=8)
        state, info = play(algorithm, federation(x, y, [19, 8, 13], 3), rounds=2)
        return state.variables, info.train_loss

    assert_close(*on_both(train, monkeypatch), 1e-4)


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="the VAE has one program for all")
def test_the_vae_finds_the_same_weights(monkeypatch):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(3, 64)).repeat([12, 5, 3], 0) + rng.normal(0, 0.05, (20, 64))

    def fuse():
        return jax.jit(fusion_weights)(KEY, [features.astype("f")], np.ones(20)).weights

    assert_close(*on_both(fuse, monkeypatch), 0.01)
