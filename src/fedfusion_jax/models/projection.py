"""MOON's projection head, between any model's features and its output layer."""

from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn

from fedfusion_jax.core import trees
from fedfusion_jax.core.representation import output_layer, representation
from fedfusion_jax.core.types import Model, Setup, Variables
from fedfusion_jax.errors import InputError

NAME = "projection_head"


class _Head(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nn.relu(nn.Dense(x.shape[1])(x))
        return nn.Dense(x.shape[1])(hidden)


def with_projection_head(model: Model) -> Model:
    """`model` with two more dense layers before its output layer, each as wide as its features."""

    def init(key: jax.Array, x: jax.Array) -> Variables:
        variables = model.init(key, x)
        if jax.eval_shape(model.predict, variables, x).ndim > 2:
            raise InputError("MOON needs one row of features for each example. Leave it out.")
        width, _ = Setup(variables, model.anatomy(x), 0).output_shape
        head = _Head().init(jax.random.fold_in(key, 1), jax.numpy.zeros((1, width)))["params"]
        return {**variables, "params": {**variables["params"], NAME: head}}

    def projected(run: Callable[[Variables], Any], variables: Variables, x: jax.Array) -> Any:
        params, layer = dict(variables["params"]), output_layer(model.anatomy(x), "MOON")
        head, inner = {"params": params.pop(NAME)}, {**variables, "params": params}

        def twice(variables: Variables) -> Any:
            outputs, changed = run(variables)
            return outputs, (outputs, changed)

        features, (outputs, changed) = representation(twice, inner, layer)
        *bias, kernel = (trees.at(variables, path) for path in layer)
        projection: Any = _Head().apply(head, features)
        logits = projection @ kernel.reshape(-1, kernel.shape[-1]) + sum(b[None] for b in bias)
        return logits.reshape(outputs.shape), changed

    return model._replace(
        init=init,
        train=lambda own, x, *rest: projected(lambda v: model.train(v, x, *rest), own, x),
        predict=lambda own, x: projected(lambda v: (model.predict(v, x), ()), own, x)[0],
    )
