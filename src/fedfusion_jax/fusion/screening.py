"""Three checks that tell a rare client from a harmful one, since fusion would promote both."""

import jax
import jax.numpy as jnp

from fedfusion_jax.core.types import Scalar

LONGEST = 5.0
"""An update counts as at most this many times as long as the cohort's median one."""

OUTSIZED = 300
"""An update that is so many times as long as the median one is named in the output."""

OPPOSED = -0.15
"""An agreement below this contradicts the client's lookalikes."""

_CREDIBLE, _INCREDIBLE = -0.08, -0.16
_MOST_EXCUSED = 10
_MIN_LOSS = 1e-3  # of the reference loss; smaller losses no longer predict an update's length
_BANDWIDTH = 0.25  # of the mean squared distance from the cohort's centre
_MAX_NEIGHBOUR_DISTANCE = 1.0  # squared, in the same unit; two unrelated clients are 2 apart
_MAX_SKEW = 0.1  # total variation distance from uniform of a label mix that counts as balanced


def median(values: jax.Array, present: jax.Array) -> jax.Array:
    """The lower median of the `present` values; infinite if there is none."""
    return jnp.sort(jnp.where(present, values, jnp.inf))[jnp.maximum(present.sum() - 1, 0) // 2]


def excesses(lengths: jax.Array, steps: jax.Array) -> jax.Array:
    """How many times as long as the median one each update is; 1 for a client with 0 `steps`.

    An update may be long in all or long for each step, as clients' sizes differ, so the lesser of
    the two counts.
    """
    present = (steps > 0) & (lengths > 0)
    whole, each = (x / median(x, present) for x in (lengths, lengths / jnp.maximum(steps, 1)))
    return jnp.where(present, jnp.minimum(whole, each), 1)


def restraints(lengths: jax.Array, steps: jax.Array) -> jax.Array:
    """Factors from 0 to 1 that shorten outsized updates. A client with 0 `steps` is absent."""
    return jnp.minimum(LONGEST / excesses(lengths, steps), 1)


def compute_length_discounts(
    length_ratios: jax.Array, losses: jax.Array, present: jax.Array, reference_loss: Scalar
) -> jax.Array:
    """Return factors from 0 to 1 on the weights of updates that are too long for their loss.

    An update's length falls in proportion to its loss as a client fits its data. The length limit
    of a client that has more left to learn than the median one therefore grows by the ratio of
    their losses. Only a loss up to `reference_loss` counts, so a client whose inputs have the wrong
    scale gains nothing. An update past its limit is shortened to that limit, and loses weight
    further unless the rest of its loss ratio, up to `_MOST_EXCUSED`, explains the excess.

    Args:
      length_ratios: `(clients,)` from `excesses`.
      losses: `(clients,)` mean training losses.
      present: `(clients,)` mask of the clients that replied.
      reference_loss: the loss that an honest client has before it has learnt anything.
    """
    median_loss = jnp.maximum(median(losses, present), 1e-12)
    loss_ratios = jnp.maximum(jnp.maximum(losses, _MIN_LOSS * reference_loss) / median_loss, 1)
    growth = jnp.minimum(loss_ratios, jnp.maximum(reference_loss / median_loss, 1))
    factors = jnp.minimum(LONGEST * growth / length_ratios, 1)
    return factors * jnp.minimum(jnp.minimum(loss_ratios / growth, _MOST_EXCUSED) * factors, 1)


def confidences(
    bias: jax.Array, kernel: jax.Array, sent: jax.Array, present: jax.Array
) -> jax.Array:
    """About −1 to 1: whether each client made the model less sure of itself, or more.

    It is the cosine between the output layer's kernel and its change, without the part that follows
    the bias, and so the client's mix of labels. Labels that can be learnt raise it, however rare
    they are. Random labels lower it, and so does a reversed update. A fall that most of the cohort
    shares is the model's fault, and is left out. With under three classes nothing is left to read.

    Args:
      bias: `(clients, outputs)` changes of the output layer's bias.
      kernel: `(clients, inputs, outputs)` changes of its kernel.
      sent: `(inputs, outputs)`, the kernel that they began from.
      present: `(clients,)`
    """
    if bias.shape[1] < 3:
        return jnp.zeros(len(bias))
    pattern = (bias / jnp.maximum(jnp.linalg.norm(bias, axis=1, keepdims=True), 1e-30))[:, None]
    rest = kernel - pattern * (kernel * pattern).sum(2, keepdims=True)
    sent = sent - sent.mean(1, keepdims=True)
    lengths = jnp.linalg.norm(rest, axis=(1, 2)) * jnp.linalg.norm(sent)
    cosines = jnp.where(lengths > 0, (rest * sent[None]).sum((1, 2)) / lengths, 0)
    return cosines - jnp.minimum(median(cosines, present), 0)


def agreements(
    statistics: jax.Array, moves: jax.Array, mixes: jax.Array, present: jax.Array
) -> jax.Array:
    """Return the mean cosine, from −1 to 1, between each client's move and its neighbours' moves.

    Running statistics describe a client's inputs, and clients with similar inputs should pull the
    same way. Two clients are neighbours if their statistics are close, or if both have balanced
    labels, since the distances between IID clients are only noise. Clients with different classes
    oppose each other although both are honest, so a client without a neighbour gets 0.

    Args:
      statistics: `(clients, features)`, from `standardise`.
      moves: `(clients, ...)` changes of any parameters.
      mixes: `(clients, classes)` estimated label mixes.
      present: `(clients,)` mask of the clients that replied.
    """
    products = statistics @ statistics.T / statistics.shape[1]
    distances = jnp.diag(products)[:, None] + jnp.diag(products)[None] - 2 * products
    is_balanced = jnp.abs(mixes - 1 / mixes.shape[1]).sum(1) / 2 < _MAX_SKEW
    neighbours = (distances < _MAX_NEIGHBOUR_DISTANCE) | (is_balanced[:, None] & is_balanced[None])
    neighbours &= present[None] & ~jnp.eye(len(present), dtype=bool)
    moves = moves.reshape(len(moves), -1)
    moves /= jnp.maximum(jnp.linalg.norm(moves, axis=1, keepdims=True), 1e-30)
    return (jax.nn.softmax(-distances / _BANDWIDTH, where=neighbours) * (moves @ moves.T)).sum(1)


def standing(dissent: jax.Array) -> jax.Array:
    """From 1, to 0 for a client that contradicted its lookalikes in half its replies."""
    return jnp.clip(2 - 4 * dissent, 0, 1)


def credibility(confidence: jax.Array) -> jax.Array:
    """From 0 for a client whose mean `confidence` is well below zero, to 1."""
    return jnp.clip((confidence - _INCREDIBLE) / (_CREDIBLE - _INCREDIBLE), 0, 1)
