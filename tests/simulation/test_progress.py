import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedfusion_jax as ff
from tests.support import BOWL, KEY, constants

DATA = constants([1, 3], [2, 2])


def train(rate, **options):
    algorithm = ff.fedavg(BOWL, optax.sgd(rate), local_epochs=1)
    return ff.simulate(algorithm, ff.init(KEY, algorithm, DATA), DATA, 3, **options)[1]


def loss(rate, rounds):
    """Each round takes w from 0 towards 2 by `rate`, and the examples lie 1 from there."""
    return ((2 * (1 - rate) ** np.array(rounds)) ** 2 + 1) / 2


def test_a_callback_hears_each_round_once_on_several_devices(capsys):
    rows = []
    train(0.5, callback=rows.append, progress=True, placement=ff.Placement(jax.devices()[:2]))
    assert [row.round for row in rows] == [1, 2, 3]
    np.testing.assert_allclose([row.test_loss for row in rows], loss(0.5, [1, 2, 3]))
    assert "3/3" in capsys.readouterr().err
    with pytest.raises(ff.InputError, match="callback must be a function"):
        train(0.5, callback=rows)


def test_a_vmapped_sweep_has_one_bar_for_each_call_and_is_one_frame(capsys):
    rows = []
    sweep = jax.jit(jax.vmap(lambda rate: train(rate, progress=True, callback=rows.append)))
    for _ in range(2):
        history = sweep(jnp.array([0.5, 0.25]))
        jax.effects_barrier()
        assert capsys.readouterr().err.count("\n") == 1
    assert len(rows) == 12

    frame = history.replace(report={"a": {"b": history.round}}).to_frame("rate")
    assert frame.rate.tolist() == [0, 0, 0, 1, 1, 1] and "weights" not in frame
    assert frame["round"].tolist() == frame["a/b"].tolist() == [1, 2, 3] * 2
    np.testing.assert_allclose(frame.test_loss[3:], loss(0.25, [1, 2, 3]))
    with pytest.raises(ff.InputError, match="one name for each vmap"):
        history.to_frame("rate", "seed")
