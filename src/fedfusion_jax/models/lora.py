"""Low-rank adapters for any model's dense layers."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from fedfusion_jax.core import adapters, filters, trees
from fedfusion_jax.core.filters import FilterLike
from fedfusion_jax.core.hashing import quick_key
from fedfusion_jax.core.types import Anatomy, Model, Path, Variables
from fedfusion_jax.errors import InputError, require_count
from fedfusion_jax.models.adapter import adapt
from fedfusion_jax.models.low_rank import run_adapted

_INPUT_AXES = {"query": 1, "key": 1, "value": 1, "out": 2}  # in the kernels of Flax's attention


def _sides(path: Path, shape: tuple[int, ...]) -> tuple[int, int] | None:
    """The numbers of inputs and of outputs, if the array is a dense layer's kernel."""
    axes = {2: 1, 3: _INPUT_AXES.get(path[-2])}.get(len(shape))
    if path[-1] != "kernel" or not axes:
        return None
    return math.prod(shape[:axes]), math.prod(shape[axes:])


def lora(model: Any, rank: int, *, layers: FilterLike = "*", trainable: FilterLike = ()) -> Model:
    """`model` with LoRA (Hu et al., arXiv 2106.09685): only adapters and the output layer train.

    Each dense layer's kernel W acts as W + AB. B starts at zero, and A as in PEFT.

    Args:
      model: a Flax module, or a `Model`.
      rank: of the factors. It is LoRA's α too, so their product is not scaled.
      layers: patterns for the dense layers that get adapters.
      trainable: patterns for further parameters that train whole.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=4)
    >>> algorithm = ff.fedavg(ff.lora(ff.models.MLP(10), 4), optax.adamw(0.001))
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm))(state, data)
    >>> print(int(info.bytes_up), int(info.bytes_down))
    49312 49312
    """
    require_count("LoRA's rank", rank)
    base = model if isinstance(model, Model) else adapt(model)

    def whole(variables: Variables, anatomy: Anatomy) -> set[Path]:
        paths = traverse_util.flatten_dict({"params": variables["params"]})
        named = (path for path in paths if path[1] in ("output", "output_hidden"))
        further = filters.as_filter(trainable)(variables, anatomy)
        return {*named, *(anatomy.output_layer or ()), *further}

    def init(key: jax.Array, x: jax.Array) -> Variables:
        variables, anatomy = base.init(key, x), base.anatomy(x)
        chosen = set(filters.as_filter(layers)(variables, anatomy)) - set(anatomy.fixed)
        key, factors = quick_key(jax.random.fold_in(key, 2)), {}
        for number, path in enumerate(sorted(chosen - whole(variables, anatomy))):
            kernel = trees.at(variables, path)
            if sides := _sides(path, kernel.shape):
                own, limit = jax.random.fold_in(key, number), sides[0] ** -0.5
                a = jax.random.uniform(own, (sides[0], rank), kernel.dtype, -limit, limit)
                factors[*path[:-1], adapters.A] = a
                factors[*path[:-1], adapters.B] = jnp.zeros((rank, sides[1]), kernel.dtype)
                if rank > max(sides):
                    raise InputError(
                        f"LoRA's rank is {rank}, but {'/'.join(path[1:-1])} has only {sides[0]} "
                        f"inputs and {sides[1]} outputs. Lower it, as to 8."
                    )
        if not factors:
            raise InputError(
                "LoRA found no dense layer to adapt, other than those that train whole. Leave it "
                "out, or choose other layers."
            )
        return trees.joined(variables, factors)

    def anatomy(x: jax.Array) -> Anatomy:
        own, shapes = base.anatomy(x), jax.eval_shape(init_once, jax.random.key(0), x)
        factors = {("params", *layer, adapters.B) for layer in adapters.layers_in(shapes)}
        factors |= {(*path[:-1], adapters.A) for path in factors}
        free = factors | whole(shapes, own)
        return own._replace(fixed=filters.resolve(shapes, own, lambda *_: free, None).fixed)

    def train(variables: Variables, *given: Any) -> Any:
        return run_adapted(lambda own: base.train(own, *given), variables)

    def predict(variables: Variables, x: jax.Array) -> jax.Array:
        return run_adapted(lambda own: base.predict(own, x), variables)

    init_once = jax.jit(init)
    return base._replace(init=init_once, train=train, predict=predict, anatomy=anatomy)
