"""The exact area under the ROC curve, without holding every example's score for every class."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fedfusion_jax.tasks.base import Groups


def _count_below(
    ordered: jax.Array, start: jax.Array, size: jax.Array, scores: jax.Array, longest: jax.Array
) -> jax.Array:
    """How many of `ordered[start : start + size]` are below each score; a tie counts a half."""
    bits = 32 - jax.lax.clz(longest)

    def halve(turn: jax.Array, counts: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        def grown(count: jax.Array, compare: Callable[..., jax.Array]) -> jax.Array:
            more = count + (1 << (bits - 1 - turn))
            fits = (more <= size) & compare(ordered.at[start + more - 1].get(mode="clip"), scores)
            return jnp.where(fits, more, count)

        return grown(counts[0], jnp.less), grown(counts[1], jnp.less_equal)

    below, up_to = jax.lax.fori_loop(0, bits, halve, (jnp.zeros_like(size),) * 2)
    return (below + up_to) / 2


def mean_auc(
    groups: Groups,
    labels: jax.Array,
    own_scores: jax.Array,
    against: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]],
) -> jax.Array:
    """Each set's mean AUC over the labels of which it has positive and negative examples.

    The positives are sorted once. A second pass then finds each negative's place among them.

    Args:
      groups: the sets.
      labels: `(examples, k)`, those that each example is positive for; past the last for none.
      own_scores: `(examples, k)`, its scores for them.
      against: `(outputs, y) -> (scores, negative)`, both `(batch, labels)`.
    """
    sets = jnp.broadcast_to(groups.of[:, None], labels.shape)
    positives = groups._replace(of=sets).tally(labels)
    width = positives.shape[1]
    cells = jnp.where(labels < width, sets * width + labels, positives.size)
    _, ordered = jax.lax.sort((cells.ravel(), own_scores.ravel()), num_keys=2)
    starts = jnp.cumsum(positives).reshape(positives.shape) - positives
    pairs = positives * (groups.sum(jnp.ones_like(groups.of))[:, None] - positives).astype(float)

    def outranked(outputs: jax.Array, rows: jax.Array) -> jax.Array:
        scores, negative = against(outputs, groups.y[rows])
        start, size, count = (
            a[groups.of[rows], : scores.shape[1]] for a in (starts, positives, pairs)
        )
        above = size - _count_below(ordered, start, size, scores, positives.max())
        shares = jnp.where(negative & (count > 0), above / count, 0)
        return jnp.where(jnp.isnan(scores), jnp.nan, shares).sum(1)

    return groups.sum(groups.revisit(outranked)) / (pairs > 0).sum(1)
