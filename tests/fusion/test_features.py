import jax.numpy as jnp
import numpy as np
import pytest

from fedfusion_jax import InputError
from fedfusion_jax.core.types import NormLayer
from fedfusion_jax.fusion import norm_blocks
from fedfusion_jax.fusion.features import principal_coordinates, standardise
from tests.support import assert_close

MODELS = {name: np.array([[value]]) for name, value in zip("mvbg", (1, np.e**4, 3, 4), strict=True)}


def test_blocks_are_mean_log_deviation_shift_and_scale():
    batch = NormLayer("batch", ("m",), ("v",), ("b",), ("g",))
    group = NormLayer("group", None, None, ("b",), ("g",))
    assert_close(np.ravel(norm_blocks(MODELS, [batch, group])), np.array([1, 2, 3, 4, 3, 4]))
    with pytest.raises(InputError, match="only BatchNorm keeps running statistics"):
        norm_blocks(MODELS, [group], ["mean"])


def test_blocks_are_centred_and_scaled_apart_and_a_constant_stays_zero():
    blocks = [
        jnp.array([[np.nan], [1], [5]]),
        jnp.array([[9], [30], [10]]),
        jnp.full((3, 1), 1e4 / 3),
    ]
    features = standardise(blocks, jnp.array([False, True, True]))
    assert features.tolist() == [[0, 0, 0], [-1, 1, 0], [1, -1, 0]]


@pytest.mark.parametrize("shape", [(10, 300), (100, 20), (100, 300)])
def test_rotation_keeps_lengths_and_where_it_drops_nothing_angles(shape):
    features = np.random.default_rng(0).normal(size=shape).astype("f")
    leading, remainder = principal_coordinates(jnp.asarray(features))
    assert_close(np.square(leading).sum(1) + remainder, np.square(features).mean(1), 1e-4)
    if min(shape) <= 64:
        assert_close(leading @ leading.T, features @ features.T / shape[1], 1e-4)
