"""Any number of labels for each example: `y` is `(examples, labels)` of 0 and 1."""

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.tasks.base import Groups, Metric, Task
from fedfusion_jax.tasks.ranking import mean_auc


def binary_cross_entropy(logits: jax.Array, y: jax.Array) -> jax.Array:
    """Each example's sigmoid cross-entropy, averaged over the labels."""
    return optax.sigmoid_binary_cross_entropy(logits, y).mean(1)


def _macro_f1(predicted: jax.Array, groups: Groups) -> jax.Array:
    true = groups.y > 0
    hits, claims = groups.sum(predicted & true), groups.sum(predicted) + groups.sum(true)
    scores = (2 * hits / jnp.maximum(claims, 1)).mean(1)
    return jnp.where(groups.sum(groups.weights) > 0, scores, jnp.nan)


def _auc(logits: jax.Array, groups: Groups) -> jax.Array:
    labels = jnp.where(groups.y > 0, jnp.arange(groups.width)[None], groups.width + 1)
    held = groups._replace(revisit=lambda measure: measure(logits, jnp.arange(len(logits))))
    return mean_auc(held, labels, logits, lambda logits, y: (logits, y == 0))


MULTILABEL = Task(
    binary_cross_entropy,
    {
        "accuracy": Metric(
            lambda logits, y: ((logits > 0) == (y > 0)).all(1), lower_is_better=False
        ),
        "f1": Metric(lambda logits, y: logits > 0, _macro_f1, lower_is_better=False),
        "auc": Metric(lambda logits, y: logits, _auc, lower_is_better=False),
    },
    main="auc",
)
