"""The next token at each place of a sequence: `y` is `(examples, length)`, and 0 is padding."""

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.tasks.base import Groups, Metric, Task


def _tokens(y: jax.Array) -> jax.Array:
    return (y != 0).sum(1, dtype=jnp.int32)


def _mean_over_tokens(values: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.where(y != 0, values, 0).sum(1) / jnp.maximum(_tokens(y), 1)


def token_cross_entropy(logits: jax.Array, y: jax.Array) -> jax.Array:
    """Each sequence's cross-entropy, averaged over the tokens that are not padding."""
    return _mean_over_tokens(optax.softmax_cross_entropy_with_integer_labels(logits, y), y)


def _perplexity(losses: jax.Array, groups: Groups) -> jax.Array:
    return jnp.exp(groups.mean(losses))


NEXT_TOKEN = Task(
    token_cross_entropy,
    {
        "accuracy": Metric(
            lambda logits, y: _mean_over_tokens(logits.argmax(-1) == y, y), lower_is_better=False
        ),
        "perplexity": Metric(token_cross_entropy, _perplexity, lower_is_better=True),
    },
    main="perplexity",
    weights=_tokens,
)
