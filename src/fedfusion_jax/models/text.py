"""Networks over rows of token ids, in which 0 is padding."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from fedfusion_jax import defaults
from fedfusion_jax.errors import InputError
from fedfusion_jax.models.layers import EPSILON, Dense, normalise


def _require_tokens(tokens: jax.Array, model: str) -> None:
    if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise InputError(
            f"{model} needs rows of integer token ids, but the examples are {tokens.dtype} of "
            f"shape {tokens.shape[1:]}. Give it a text column, or use the model mlp."
        )


class BiLSTM(nn.Module):
    """Embedding, an LSTM each way, the mean over tokens, norm, output.

    Rows are token ids below `vocabulary_size`, padded at either end with 0.
    """

    classes: int
    vocabulary_size: int
    norm: str = defaults.NORM
    width: int = 64

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool = False) -> jax.Array:
        _require_tokens(tokens, "bilstm")
        leading = (tokens > 0).argmax(1)
        tokens = jax.vmap(jnp.roll)(tokens, -leading)  # padding at the start moves to the end
        lengths = jnp.max(jnp.where(tokens > 0, jnp.arange(tokens.shape[1])[None] + 1, 1), 1)
        x = nn.Embed(self.vocabulary_size, self.width, name="embedding")(tokens)
        uniform = nn.initializers.variance_scaling(1, "fan_in", "uniform")
        cells = [
            nn.OptimizedLSTMCell(self.width, recurrent_kernel_init=uniform, name=name)
            for name in ("forward", "backward")
        ]
        start = (jnp.zeros((len(x), self.width), x.dtype),) * 2
        both: Any = nn.Bidirectional(nn.RNN(cells[0]), nn.RNN(cells[1]))(
            x, initial_carry=(start, start), seq_lengths=lengths
        )
        real = jnp.arange(tokens.shape[1])[None] < lengths[:, None]
        x = normalise(both.mean(1, where=real[..., None]), self.norm, train, "norm")
        return Dense(self.classes, name="output")(x)


def _sinusoids(positions: jax.Array, width: int) -> jax.Array:
    """`(batch, length) -> (batch, length, width)`, as in Vaswani et al., arXiv 1706.03762."""
    angles = jnp.einsum("bl,f->blf", positions, 1e-4 ** (jnp.arange(0, width, 2) / width))
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)[..., :width]


class Transformer(nn.Module):
    """A causal language model: `(batch, length)` ids to `(batch, length, vocabulary_size)` logits.

    Each of `depth` blocks has self-attention and a perceptron, each after a LayerNorm. Padding is
    neither attended to nor counted as a position. With `classes` it has so many outputs for each
    row instead: every token sees all the others, and the output layer gets their mean.
    """

    vocabulary_size: int
    norm: str = "layer"
    width: int = 64
    depth: int = 2
    heads: int = 4
    classes: int | None = None

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool = False) -> jax.Array:
        _require_tokens(tokens, "transformer")
        if self.norm not in ("layer", "none"):
            raise InputError(
                f"With {self.norm} norm, transformer would see the tokens that it is to predict. "
                f"Leave out --norm."
            )

        def norm(x: jax.Array, name: str) -> jax.Array:
            return nn.LayerNorm(EPSILON, name=name)(x) if self.norm == "layer" else x

        real = tokens > 0
        itself = jnp.eye(tokens.shape[1], dtype=bool)[
            None, None
        ]  # or leading padding would see all
        visible = real[:, None, None] | itself
        visible = visible if self.classes else (nn.make_causal_mask(tokens) > 0) & visible
        unit = nn.initializers.normal(1)
        x = nn.Embed(self.vocabulary_size, self.width, embedding_init=unit, name="embedding")(
            tokens
        )
        x += _sinusoids(jnp.cumsum(real, 1), self.width).astype(x.dtype)
        for block in range(1, self.depth + 1):
            attention = nn.MultiHeadAttention(self.heads, name=f"attention{block}")
            x += attention(norm(x, f"attention_norm{block}"), mask=visible)
            wide = Dense(4 * self.width, name=f"wide{block}")(norm(x, f"dense_norm{block}"))
            x += Dense(self.width, name=f"narrow{block}")(nn.relu(wide))
        x = norm(x, "norm")
        if self.classes:
            x = (x * real[..., None]).sum(1) / jnp.maximum(real.sum(1, keepdims=True), 1)
        return Dense(self.classes or self.vocabulary_size, name="output")(x)
