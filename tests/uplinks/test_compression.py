"""Compressors, and the bytes that a round reports."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedfusion_jax as ff
from fedfusion_jax.core.types import Anatomy
from fedfusion_jax.round import traffic
from fedfusion_jax.uplinks.coding import compressor
from fedfusion_jax.uplinks.compressors import quantizing, signing, sparsifying
from tests.support import BOWL, KEY, SLOPE, assert_close, constants, play

STEP = optax.sgd(1.0)
VECTOR = np.random.default_rng(0).standard_t(3, 2500).astype(np.float32)


def send(uplink, vector, key=KEY, owed=()):
    update = {"params": {"w": vector, "own": jnp.ones(7)}, "batch_stats": {"mean": jnp.ones(3)}}
    local = SimpleNamespace(key=key, anatomy=Anatomy(local=(("params", "own"),)))
    return uplink.update(update, owed, local)


def packed(array, bits):
    words = np.array(array).view(np.uint32) if bits == 32 else np.array(array, np.uint32)
    return np.packbits(words.reshape(-1, 1) >> np.arange(bits)[None] & 1).tobytes()


def unpacked(data, like, bits):
    digits = np.unpackbits(np.frombuffer(data, np.uint8), count=like.size * bits).reshape(-1, bits)
    words = (digits.astype(np.uint32) << np.arange(bits)[None]).sum(1).astype(np.uint32)
    return (words.view(np.float32) if bits == 32 else words.astype(like.dtype)).reshape(like.shape)


@pytest.mark.parametrize(
    ("codec", "length"),
    [
        (quantizing(3, rotate=True, shrink=True), 3 * (1024 * 3 // 8 + 8)),
        (sparsifying(0.01), 38 + 25 * 4),  # 25 positions of 12 bits
        (signing(), 313 + 3 * 4),
    ],
)
def test_counted_bytes_are_the_length_of_an_encoding_that_gives_the_message(codec, length):
    update, _, size = jax.jit(lambda v: send(compressor(codec, False), v)[0]._replace(report=()))(
        VECTOR
    )
    code = [(array, int(bits)) for array, bits in jax.jit(codec.encode)(VECTOR, KEY)]
    pieces = [packed(*part) for part in code]
    wire = b"".join(pieces) + np.ones(3, np.float32).tobytes()
    assert size == len(wire) == length + 12
    arrays = [unpacked(piece, *part) for piece, part in zip(pieces, code, strict=True)]
    decoded = jax.jit(codec.decode, static_argnums=1)(arrays, len(VECTOR), KEY)
    whole = {"params": {"w": decoded, "own": np.ones(7)}, "batch_stats": {"mean": np.ones(3)}}
    assert_close(update, whole)


def test_quantising_has_no_bias_and_rotation_lowers_its_error():
    errors = {}
    for rotate in (False, True):
        draw = jax.vmap(
            lambda key, r=rotate: send(ff.uplinks.quantize(2, r), VECTOR, key)[0].update
        )
        error = np.array(jax.jit(draw)(jax.random.split(KEY, 100))["params"]["w"]) - VECTOR
        errors[rotate] = np.square(error).mean()
        assert np.square(error.mean(0)).mean() == pytest.approx(errors[rotate] / 100, rel=0.15)
    assert errors[True] < errors[False] / 4


@pytest.mark.parametrize(
    ("uplink", "expected"),
    [
        (ff.uplinks.topk(0.25), [-12, 6, 0, 0]),  # sends −4, then 6, then −8
        (ff.uplinks.sign(feedback=False), [-6, 6, 6, -6]),
    ],
)
def test_three_rounds_by_hand_and_a_broken_client_is_still_dropped(uplink, expected):
    data = constants([[4, -3, -0.5, 0.5], [9, np.nan, 0, 0]], [1, 1])
    state, info = play(ff.fedavg(SLOPE, STEP, local_epochs=1, uplink=uplink), data, 3)
    assert_close(state.variables["params"]["w"], np.array(expected))
    assert (info.dropped, info.bytes_up, info.bytes_down) == (1, 2 * 5, 2 * 16)


@pytest.mark.parametrize("uplink", [ff.uplinks.sign(), ff.uplinks.quantize(1, True, True)])
def test_what_error_feedback_owes_is_the_rest_and_does_not_grow(uplink):
    def step(owed, key):
        message, owed = send(uplink, vector, key, owed)
        return owed, message.update["params"]["w"]

    vector = np.random.default_rng(0).normal(size=1024).astype(np.float32)
    owed, sent = jax.lax.scan(step, {"params": jnp.zeros(1024)}, jax.random.split(KEY, 400))
    assert_close(np.sum(sent, 0, float) + owed["params"], 400 * vector, 1e-2)
    assert np.linalg.norm(owed["params"]) < 0.15 * np.linalg.norm(400 * vector)


def test_a_message_is_compressed_with_feedback_of_its_own_but_for_integers_and_scalars():
    def train(variables, state, local):
        message = {"row": jnp.array([3.0, 2, 0, 0]), "counts": jnp.arange(2), "one": 0.25}
        return local.train(variables)._replace(message=message), state

    server = ff.Server(lambda setup: (), lambda p, s, key: (p._replace(report=p.message), s))
    parts = {"client": ff.Client(update=train, server=server), "uplink": ff.uplinks.topk(0.25)}
    _, info = play(ff.fedavg(SLOPE, STEP, **parts), constants([[4, 3, 2, 1]], [1]), 2)
    assert (info.row.tolist(), info.counts.tolist(), info.one) == ([0, 4, 0, 0], [0, 1], 0.25)
    assert info.bytes_up == 5 + 5 + 8 + 4


def test_stages_add_their_traffic_even_past_32_bits_and_what_stays_costs_nothing():
    params = {"w": jnp.zeros(1), "fixed": jnp.zeros(30), "own": jnp.zeros(500)}
    model = BOWL._replace(init=lambda key, x: {"params": params, "batch_stats": {}})

    def choose(population, state, key):
        return ff.Selection(jnp.arange(4), {"bytes_down": 5 * population.model_bytes}), state

    def serve(proposal, state, key):
        return proposal._replace(report={"bytes_down": proposal.cohort.model_bytes}), state

    parts = {
        "sampler": ff.Sampler(lambda setup: (), choose),
        "server": ff.Server(lambda setup: (), serve),
        "client": ff.ClientRule(report=lambda *_: {"bytes_up": 2**33, "bytes_down": 100}),
    }
    algorithm = ff.fedavg(model, STEP, trainable=["w", "own"], local="own", **parts)
    _, info = play(algorithm, constants([1, 2, 3, 4, 5], [1, 0, 1, 1, 1]))
    assert (info.bytes_up, info.bytes_down) == (3.0 * 2**33, 3 * (4 + 100) + 5 * 4 + 4)


def test_many_equal_sizes_are_rounded_once():
    total = traffic.total(jnp.full(100_000, 796_841.0), jnp.arange(100_000) > 0)
    assert total == np.float32(796_841 * 99_999)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ff.uplinks.topk(10), "share above 0"),
        (lambda: ff.uplinks.quantize(32), "at most 16"),
        (lambda: ff.uplinks.sign("maybe"), "true or false"),
    ],
)
def test_bad_options_are_named(make, message):
    with pytest.raises(ff.InputError, match=message):
        make()
