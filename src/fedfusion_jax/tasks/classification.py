"""One class for each example."""

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.tasks.base import Groups, Metric, Task
from fedfusion_jax.tasks.ranking import mean_auc

_BINS = 10


def _single(outputs: jax.Array) -> bool:
    return outputs.ndim == 1 or outputs.shape[-1] == 1


def cross_entropy(logits: jax.Array, y: jax.Array) -> jax.Array:
    """Softmax cross-entropy per example; a single output is the logit of class 1."""
    if _single(logits):
        return optax.sigmoid_binary_cross_entropy(logits.reshape(-1), y)
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(y, logits.shape[-1]))


def predicted_classes(outputs: jax.Array) -> jax.Array:
    """The largest logit's class; a single output is the logit of class 1."""
    if _single(outputs):
        return (outputs.reshape(-1) > 0).astype(jnp.int32)
    return outputs.argmax(-1)


def _log_odds(outputs: jax.Array) -> jax.Array:
    """`(batch, classes)`. They rank as the probabilities do, which float32 would round to 1."""
    # The barriers keep the arithmetic the same wherever it is used, so that ties stay ties.
    logits = jax.lax.optimization_barrier(outputs).reshape(len(outputs), -1).astype(float)
    if logits.shape[1] <= 2:
        odds = logits if _single(logits) else jnp.diff(logits)
        return jnp.hstack([-odds, odds])
    gaps = logits - logits.max(1, keepdims=True)
    top, lesser = gaps == 0, jnp.where(gaps == 0, 0, jnp.exp(gaps))
    others = (top.sum(1, keepdims=True) - top) + (lesser.sum(1, keepdims=True) - lesser)
    return jax.lax.optimization_barrier(gaps - jnp.log(others))


def _balanced_accuracy(predicted: jax.Array, groups: Groups) -> jax.Array:
    return jnp.nanmean(groups.tally(groups.y, predicted == groups.y) / groups.tally(groups.y), 1)


def _macro_f1(predicted: jax.Array, groups: Groups) -> jax.Array:
    hits = groups.tally(groups.y, predicted == groups.y)
    return jnp.nanmean(2 * hits / (groups.tally(groups.y) + groups.tally(predicted)), 1)


def _auc(own_scores: jax.Array, groups: Groups) -> jax.Array:
    def against(outputs: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        scores = _log_odds(outputs)
        return scores, y[:, None] != jnp.arange(scores.shape[1])[None]

    return mean_auc(groups, groups.y[:, None], own_scores, against)


def _surplus_by_bin(outputs: jax.Array, y: jax.Array) -> jax.Array:
    """`(batch, bins)`: the predicted probability less the outcome, in that probability's bin.

    With two classes it is the probability of class 1, and with more that of the likeliest class.
    """
    logits = outputs.reshape(len(outputs), -1).astype(jnp.float32)
    if logits.shape[1] <= 2:
        chance, outcome = jax.nn.sigmoid(_log_odds(logits)[:, 1]), y == 1
    else:
        chance, outcome = jax.nn.softmax(logits).max(1), logits.argmax(1) == y
    bins = jnp.minimum(jnp.floor(chance * _BINS), _BINS - 1)
    return (bins[:, None] == jnp.arange(_BINS)[None]) * (chance - outcome)[:, None]


def _calibration_error(surplus: jax.Array, groups: Groups) -> jax.Array:
    """The expected calibration error of Naeini et al. (AAAI 2015), over bins of equal width."""
    return jnp.abs(groups.mean(surplus)).sum(1)


CLASSIFICATION = Task(
    cross_entropy,
    {
        "accuracy": Metric(
            lambda outputs, y: predicted_classes(outputs) == y, lower_is_better=False
        ),
        "balanced_accuracy": Metric(
            lambda out, y: predicted_classes(out), _balanced_accuracy, lower_is_better=False
        ),
        "f1": Metric(
            lambda outputs, y: predicted_classes(outputs), _macro_f1, lower_is_better=False
        ),
        "auc": Metric(
            lambda out, y: jnp.take_along_axis(_log_odds(out), y[:, None], 1),
            _auc,
            lower_is_better=False,
        ),
        "calibration_error": Metric(_surplus_by_bin, _calibration_error, lower_is_better=True),
    },
    main="accuracy",
)
