"""Tiny models and federations whose answers can be worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

import fedfusion_jax as ff
from fedfusion_jax.core.federation import Examples
from fedfusion_jax.core.trees import weighted_sum
from fedfusion_jax.core.types import Anatomy, Model, NormLayer

KEY = jax.random.key(0)
LAYER = NormLayer("n", ("batch_stats", "mean"), ("batch_stats", "var"), None, None)


def examples(x, y, sizes):
    """Client 0 holds the first rows, client 1 the next, and nobody holds those left over."""
    sizes = np.array(sizes, np.int32)
    start = (np.cumsum(sizes) - sizes).astype(np.int32)
    index = np.arange(len(y), dtype=np.int32)
    return Examples(*map(jnp.asarray, (x, np.asarray(y, np.int32), index, start, sizes)))


def federation(x, y, sizes, classes=2, test=None):
    train = examples(np.asarray(x, np.float32), y, sizes)
    counts = [
        np.bincount(np.asarray(y)[start : start + size], minlength=classes)
        for start, size in zip(train.start.tolist(), sizes, strict=True)
    ]
    return ff.FederatedData(train, test or train, jnp.asarray(np.array(counts), jnp.int32))


def blobs(sizes, rows=48, fill=0.0):
    """Three classes in 4 dimensions. The training rows that nobody holds are `fill`."""
    rng = np.random.default_rng(0)
    y = rng.integers(0, 3, rows)
    x = (rng.normal(size=(rows, 4)) + 3 * np.eye(4)[y]).astype(np.float32)
    train = np.where(np.arange(rows)[:, None] < sum(sizes), x, fill)
    return federation(train, y, sizes, 3, examples(x, y, sizes))


def constants(values, sizes):
    """Every example of client k is `values[k]`."""
    x = np.repeat(np.array(values, np.float32).reshape(len(sizes), -1), sizes, axis=0)
    return federation(x, np.zeros(len(x), int), sizes)


def toy(objective):
    """A model of one vector w, at first 0, whose loss on an example x is `objective(w, x)`."""

    def predict(variables, x):
        return jax.vmap(objective, (None, 0))(variables["params"]["w"], x)

    return Model(
        init=lambda key, x: {"params": {"w": jnp.zeros(x.shape[1])}, "batch_stats": {}},
        train=lambda variables, x, *_: (predict(variables, x), {}),
        predict=predict,
        loss=lambda outputs, y: outputs,
    )


BOWL = toy(lambda w, x: jnp.square(w - x).sum() / 2)
"""One SGD step at rate 1 lands on the batch's mean."""
SLOPE = toy(lambda w, x: w @ x)
"""The gradient is the batch's mean, wherever w is."""
REPORTER = SLOPE._replace(
    init=lambda key, x: {
        "params": {"w": jnp.zeros(2)},
        "batch_stats": {"mean": jnp.zeros(1), "var": jnp.ones(1)},
    },
    train=lambda variables, x, *_: (
        SLOPE.predict(variables, x),
        {"batch_stats": {"mean": x[0, :1], "var": x[0, 1:]}},
    ),
    anatomy=lambda x: Anatomy((LAYER,)),
)
"""Reports its examples' two numbers as its running mean and variance."""


class Tiny(nn.Module):
    dropout: float = 0.25

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, momentum=0.9, name="odd")(nn.Dense(5, use_bias=False)(x))
        return nn.Dense(3, name="output")(nn.Dropout(self.dropout)(jnp.tanh(x), not train))


def play(algorithm, data, rounds=1, **options):
    """The state and the last round's info after calls of the jitted round."""
    state, one_round = ff.init(KEY, algorithm, data), jax.jit(ff.make_round(algorithm, **options))
    for _ in range(rounds):
        state, info = one_round(state, data)
    return state, info


def cohort(params, sizes, **fields):
    params, count = {"w": jnp.asarray(params, jnp.float32)}, len(sizes)
    given = {
        "ids": jnp.arange(count),
        "sizes": jnp.asarray(sizes, jnp.float32),
        "steps": jnp.ones(count, int),
        "models": {"params": params, "batch_stats": {}},
        "staleness": jnp.zeros(count, int),
        "start": {"params": {"w": jnp.zeros_like(params["w"][0])}, "batch_stats": {}},
        "round": jnp.array(1),
        "anatomy": Anatomy(),
        "average": lambda weights: weighted_sum(weights, params),
    }
    return ff.Cohort(**(given | fields))


def assert_close(actual, expected, tolerance=1e-5, equal_nan=False):
    assert sum(np.size(leaf) for leaf in jax.tree.leaves(actual)), "nothing to compare"

    def plain(leaf):
        is_key = jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf, float)

    def check(a, b):
        np.testing.assert_allclose(
            plain(a), plain(b), rtol=tolerance, atol=tolerance, equal_nan=equal_nan
        )

    jax.tree.map(check, actual, expected)
