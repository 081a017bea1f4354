"""Uplinks that send fewer bytes. Each keeps one model's size for every client under `feedback`."""

import jax
import jax.numpy as jnp
import scipy

from fedfusion_jax.errors import InputError, require_count, require_range
from fedfusion_jax.round.stages import Uplink
from fedfusion_jax.uplinks.coding import Code, Codec, compressor, require_switch

_LARGEST_SIDE = 32


def _blocks(vector: jax.Array) -> jax.Array:
    """`(blocks, side, side)`, filled up with zeros. `side` is a power of 2."""
    side = min(_LARGEST_SIDE, 2 ** -(-(len(vector) - 1).bit_length() // 2))
    return jnp.pad(vector, (0, -len(vector) % side**2)).reshape(-1, side, side)


def _mixed(blocks: jax.Array) -> jax.Array:
    """The Walsh-Hadamard transform of each block, which is its own inverse."""
    matrix = scipy.linalg.hadamard(blocks.shape[1], "float32")
    return jnp.einsum("ij,bjk,kl->bil", matrix, blocks, matrix, precision="highest") / len(matrix)


def quantizing(bits: int, rotate: bool, shrink: bool) -> Codec:
    """With `shrink`, each block is scaled so that its error is never longer than it is itself."""

    def signs(key: jax.Array, like: jax.Array) -> jax.Array:
        return jax.random.rademacher(jax.random.fold_in(key, 0), like.shape, jnp.float32)

    def encode(vector: jax.Array, key: jax.Array) -> Code:
        x = _blocks(vector)
        x = _mixed(x * signs(key, x)) if rotate else x
        low, high = x.min((1, 2), keepdims=True), x.max((1, 2), keepdims=True)
        step = (high - low) / (2**bits - 1)
        dither = jax.random.uniform(jax.random.fold_in(key, 1), x.shape, jnp.float32)
        levels = jnp.minimum(jnp.floor((x - low) / jnp.where(step, step, 1) + dither), 2**bits - 1)
        if shrink:
            near = low + step * levels
            along, square = ((near * y).sum((1, 2), keepdims=True) for y in (x, near))
            low, step = (y * along / jnp.where(square, square, 1) for y in (low, step))
        return [(levels.astype(jnp.uint32), bits), (low, 32), (step, 32)]

    def decode(arrays: list[jax.Array], length: int, key: jax.Array) -> jax.Array:
        levels, low, step = arrays
        x = low + step * levels
        return (_mixed(x) * signs(key, x) if rotate else x).ravel()[:length]

    return Codec(encode, decode)


def sparsifying(keep: float) -> Codec:
    def encode(vector: jax.Array, key: jax.Array) -> Code:
        _, largest = jax.lax.top_k(jnp.abs(vector), max(1, round(keep * len(vector))))
        return [(largest, (len(vector) - 1).bit_length()), (vector[largest], 32)]

    def decode(arrays: list[jax.Array], length: int, key: jax.Array) -> jax.Array:
        return jnp.zeros(length, jnp.float32).at[arrays[0]].set(arrays[1])

    return Codec(encode, decode)


def signing() -> Codec:
    def encode(vector: jax.Array, key: jax.Array) -> Code:
        real = _blocks(jnp.ones(len(vector), bool))
        return [(vector > 0, 1), (jnp.abs(_blocks(vector)).mean((1, 2), where=real), 32)]

    def decode(arrays: list[jax.Array], length: int, key: jax.Array) -> jax.Array:
        positive, sizes = arrays
        return (_blocks(jnp.where(positive, 1, -1)) * sizes[:, None, None]).ravel()[:length]

    return Codec(encode, decode)


def quantize(bits: int = 4, rotate: bool = False, feedback: bool = False) -> Uplink:
    """Rounds each value at random, without bias, to one of 2^`bits` levels.

    Each block of 1,024 values has its own range. `rotate` first turns the block at random, which
    spreads its outliers (Suresh et al., arXiv 1611.00429). With `feedback`, the rounded block is
    scaled to lie nearest to the true one, since the error that is owed would otherwise grow.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=4)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), uplink=ff.uplinks.quantize(2))
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm))(state, data)
    >>> print(int(info.bytes_up), int(info.bytes_down))
    1056 10400
    """
    require_count("bits", bits)
    require_range("bits", bits, 1, 16, closed=True)
    require_switch("rotate", rotate)
    return compressor(quantizing(bits, rotate, shrink=feedback), feedback)


def topk(keep: float = 0.01, feedback: bool = True) -> Uplink:
    """Sends the share `keep` of the values that are largest, with their positions.

    With error feedback it is the method of Stich et al., arXiv 1809.07599.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=4)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), uplink=ff.uplinks.topk(0.05))
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm))(state, data)
    >>> print(int(info.bytes_up), int(info.bytes_down))
    672 10400
    """
    if not (isinstance(keep, int | float) and 0 < keep <= 1):
        raise InputError(f"keep is a share above 0 and at most 1, such as 0.01, not {keep!r}.")
    return compressor(sparsifying(keep), feedback)


def sign(feedback: bool = True) -> Uplink:
    """Sends each value's sign, and the mean size of each block of 1,024.

    With error feedback it is the method of Karimireddy et al., arXiv 1901.09847.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=4)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), uplink=ff.uplinks.sign())
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm))(state, data)
    >>> print(int(info.bytes_up), int(info.bytes_down))
    344 10400
    """
    return compressor(signing(), feedback)
