"""Refitting the output layer from class statistics."""

import jax
import jax.numpy as jnp

from fedfusion_jax.core import trees
from fedfusion_jax.core.representation import representation, require_output_bias
from fedfusion_jax.core.types import Anatomy, Model, Scalar, Tree, Variables
from fedfusion_jax.errors import require_range
from fedfusion_jax.round.batches import Batch
from fedfusion_jax.round.stages import Calibration
from fedfusion_jax.tasks import require_classes

_DISCLOSES = (
    "calibrate=head discloses more than models: at every test, all clients send their number of "
    "examples of each class, with sums and second moments of their features. Unless those are "
    "summed securely, the server learns each client's label counts."
)


def refitted_head(shrinkage: Scalar = 0.001) -> Calibration:
    """Refits the tested model's output layer from class statistics, which disclose label counts.

    After CCVR (Luo et al., arXiv 2106.05001), in closed form: linear discriminant analysis with
    equal priors, on the features that the layer is given. `shrinkage` is the share of the mean
    variance that is added to each. Training goes on from the model as it was.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=10)
    >>> head = ff.servers.refitted_head()
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), calibrate=head)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.test_accuracy[-1]:.2f}")
    0.94
    """
    require_range("shrinkage", shrinkage, 1e-9)

    def measure(model: Model, variables: Variables, anatomy: Anatomy, batch: Batch) -> Tree:
        layer = require_output_bias(anatomy, "calibrate=head")
        require_classes(anatomy.task, "calibrate=head")
        features = representation(lambda v: (model.predict(v, batch.x), ()), variables, layer)[0]
        features = jnp.where(batch.mask[:, None], features, 0)
        classes = max(trees.at(variables, layer[0]).size, 2)
        labels = jax.nn.one_hot(batch.y, classes, axis=0) * batch.mask[None]
        return labels.sum(1), labels @ features, features.T @ features

    def apply(variables: Variables, anatomy: Anatomy, total: Tree) -> Variables:
        counts, sums, moments = total
        means = sums / jnp.maximum(counts, 1)[:, None]
        within = (moments - means.T @ sums) / counts.sum()
        ridge = shrinkage * jnp.diag(within).mean() + 1e-12
        kernel = jnp.linalg.solve(within + ridge * jnp.eye(len(within)), means.T)
        bias = jnp.where(counts > 0, -(means.T * kernel).sum(0) / 2, -1e4)
        paths = require_output_bias(anatomy, "calibrate=head")
        old = [trees.at(variables, path) for path in paths]
        new = [jnp.diff(x) if old[0].size == 1 else x for x in (bias, kernel)]  # one logit, or all
        fitted = (
            x.reshape(like.shape).astype(like.dtype) for x, like in zip(new, old, strict=True)
        )
        return trees.with_leaves(variables, dict(zip(paths, fitted, strict=True)))

    return Calibration(measure, apply, _DISCLOSES)
