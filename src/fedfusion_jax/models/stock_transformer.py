"""One transformer that takes the shape of BERT, GPT-2, Llama or ViT."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from fedfusion_jax.core.hashing import quick_key
from fedfusion_jax.models.layers import as_images

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5)),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], nn.gelu),
    **dict.fromkeys(["silu", "swish"], nn.silu),
    "relu": nn.relu,
    "tanh": jnp.tanh,
}


@dataclasses.dataclass(frozen=True)
class Patches:
    """How an image becomes a sequence."""

    shape: tuple[int, int, int]  # height, width and channels
    size: int
    mean: tuple[float, ...]  # of each channel, for pixels from 0 to 1
    deviation: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Architecture:
    """What tells one transformer from another. The defaults are BERT's."""

    width: int
    depth: int
    heads: int
    key_heads: int
    head_width: int
    hidden: int  # the width inside each perceptron
    activation: str
    epsilon: float
    vocabulary: int = 0
    longest: int = 0  # the positions that it was trained with
    patches: Patches | None = None
    positions: int = 0  # the rows of a learnt table
    first_position: int = 0
    frequencies: tuple[float, ...] = ()  # of rotary positions, in place of that table
    token_types: int = 0
    causal: bool = False
    norm_first: bool = False  # whether norms come before the layers, and not after each sum
    rms: bool = False
    gated: bool = False
    fused: bool = False  # whether one layer gives the queries, keys and values
    query_bias: bool = True  # and the keys' and values'
    attention_bias: bool = True
    dense_bias: bool = True
    tied: bool = True  # whether the embedding gives the next token's logits too
    pooler: tuple[str, str] | None = None  # the name and activation of a layer before the output
    dropout: float = 0.0
    attention_dropout: float = 0.0
    output_dropout: float = 0.0
    embedding_dropout: float | None = None  # defaults to `dropout`
    padding_id: int | None = None  # a token that RoBERTa's positions and a decoder's pooling skip


class _Layers(nn.Module):
    architecture: Architecture

    @nn.nowrap
    def norm(self, x: jax.Array, name: str) -> jax.Array:
        if self.architecture.rms:
            return nn.RMSNorm(self.architecture.epsilon, name=name)(x)
        return nn.LayerNorm(self.architecture.epsilon, use_fast_variance=False, name=name)(x)

    @nn.nowrap
    def drop(self, x: jax.Array, rate: float, train: bool) -> jax.Array:
        if not (train and rate):
            return x
        return nn.Dropout(rate)(x, False, quick_key(self.make_rng("dropout")))


def _rotated(x: jax.Array, places: jax.Array, frequencies: tuple[float, ...]) -> jax.Array:
    """`(batch, length, heads, width)` with rotary positions (Su et al., arXiv 2104.09864)."""
    angles = places[:, :, None, None] * np.array(frequencies, np.float32)[None, None, None]
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class _Block(_Layers):
    @nn.nowrap
    def attend(self, x: jax.Array, visible: jax.Array, places: jax.Array, train: bool) -> jax.Array:
        own = self.architecture
        dense = functools.partial(nn.Dense, use_bias=own.query_bias)
        if own.fused:
            parts = jnp.split(dense(3 * own.width, name="query_key_value")(x), 3, -1)
        else:
            heads = {"query": own.heads, "key": own.key_heads, "value": own.key_heads}
            parts = [dense(n * own.head_width, name=name)(x) for name, n in heads.items()]
        query, key, value = (part.reshape(*x.shape[:2], -1, own.head_width) for part in parts)
        if own.frequencies:
            query, key = (_rotated(part, places, own.frequencies) for part in (query, key))
        key, value = (jnp.repeat(part, own.heads // own.key_heads, 2) for part in (key, value))
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * own.head_width**-0.5
        scores = jnp.where(visible, scores, jnp.finfo(scores.dtype).min)
        weights = self.drop(nn.softmax(scores), own.attention_dropout, train)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(*x.shape[:2], -1)

    @nn.nowrap
    def perceptron(self, x: jax.Array) -> jax.Array:
        own = self.architecture
        dense = functools.partial(nn.Dense, use_bias=own.dense_bias)
        wide, activation = dense(own.hidden, name="wide")(x), ACTIVATIONS[own.activation]
        wide = (
            activation(dense(own.hidden, name="gate")(x)) * wide if own.gated else activation(wide)
        )
        return dense(own.width, name="narrow")(wide)

    @nn.compact
    def __call__(
        self,
        x: jax.Array,  # (batch, length, width)
        visible: jax.Array,  # (batch, 1, queries, keys)
        places: jax.Array,  # (batch, length)
        only: jax.Array | None,  # (batch,): the one token to go on with
        train: bool,
    ) -> jax.Array:
        own = self.architecture

        def before(x: jax.Array, name: str) -> jax.Array:
            return self.norm(x, name) if own.norm_first else x

        def added(x: jax.Array, change: jax.Array, name: str) -> jax.Array:
            x += self.drop(change, own.dropout, train)
            return x if own.norm_first else self.norm(x, name)

        seen = self.attend(before(x, "attention_norm"), visible, places, train)
        if only is not None:
            x, seen = (jnp.take_along_axis(each, only[:, None, None], 1) for each in (x, seen))
        seen = nn.Dense(own.width, own.attention_bias, name="attention")(seen)
        x = added(x, seen, "attention_norm")
        return added(x, self.perceptron(before(x, "dense_norm")), "dense_norm")


class _PatchEmbedding(nn.Module):
    patches: Patches
    width: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        (height, width, channels), size = self.patches.shape, self.patches.size
        x = jax.image.resize(images, (len(images), height, width, images.shape[3]), "bilinear")
        x = jnp.broadcast_to(x, (len(x), *self.patches.shape))
        mean, deviation = np.array([self.patches.mean, self.patches.deviation])[:, None, None, None]
        x = (x - mean.astype(x.dtype)) / deviation.astype(x.dtype)
        rows, columns = height // size, width // size
        x = x[:, : rows * size, : columns * size].reshape(len(x), rows, size, columns, size, -1)
        shape = self.width, channels, size, size
        filters = self.param("filters", nn.initializers.normal(0.02), shape)
        x = jnp.einsum("brhcwi,oihw->brco", x, filters).reshape(len(x), -1, self.width)
        return x + self.param("bias", nn.initializers.zeros, (self.width,))[None, None]


class StockTransformer(_Layers):
    """`outputs` values for each example or, without them, the next token's logits at each place.

    It takes images, or rows of token ids. As everywhere here, 0 is padding, and the vocabulary's
    own token 0 has the id after its last. Padding between tokens separates the two texts of a
    pair: the tokens after it have token type 1.
    """

    outputs: int | None = None

    @nn.nowrap
    def table(self, rows: int, name: str) -> nn.Embed:
        return nn.Embed(rows, self.architecture.width, name=name)

    @nn.compact
    def __call__(self, inputs: jax.Array, train: bool = False) -> jax.Array:
        own = self.architecture
        if own.patches:
            x = _PatchEmbedding(own.patches, own.width, name="patches")(as_images(inputs, "ViT"))
            first = self.param("class_token", nn.initializers.zeros, (1, 1, own.width))
            x = jnp.concatenate([jnp.repeat(first, len(x), 0), x], 1)
            real = jnp.ones(x.shape[:2], bool)
        else:
            tokens = self.table(own.vocabulary + 1, "tokens")
            x, real = tokens(inputs), inputs != 0
        counted = real
        if own.padding_id is not None:  # a text can contain the checkpoint's padding token
            counted &= inputs != (own.padding_id or own.vocabulary)
        token_counts = jnp.cumsum(real, 1)
        places = jnp.maximum(token_counts - 1, 0)
        if own.token_types:
            is_second = jnp.cumsum((token_counts > 0) & ~real, 1) > 0
            x += self.table(own.token_types, "types")(is_second * min(own.token_types - 1, 1))
        if own.positions:
            rows = jnp.cumsum(counted, 1) * counted - 1 if own.first_position else places
            x += self.table(own.positions, "positions")(rows + own.first_position)
        rate = own.dropout if own.embedding_dropout is None else own.embedding_dropout
        x = self.drop(x if own.norm_first else self.norm(x, "norm"), rate, train)

        visible = real[:, None, None]
        if own.causal:
            visible &= jnp.tri(x.shape[1], dtype=bool)[None, None]
        pooled = jnp.where(counted, places, -1).argmax(1) if own.causal else real.argmax(1)
        for number in range(own.depth):
            only = pooled if self.outputs and number == own.depth - 1 else None
            x = _Block(own, name=f"block{number}")(x, visible, places, only, train)
        x = self.norm(x, "norm") if own.norm_first else x

        if not self.outputs:
            logits = (tokens if own.tied else self.table(own.vocabulary + 1, "next")).attend(x)
            return jnp.where(jnp.arange(own.vocabulary + 1)[None, None] > 0, logits, -1e9)
        x = x[:, 0]
        if own.pooler:
            x = ACTIVATIONS[own.pooler[1]](nn.Dense(own.width, name=own.pooler[0])(x))
        x = self.drop(x, own.output_dropout, train)
        return nn.Dense(self.outputs, use_bias=not own.causal, name="output")(x)
