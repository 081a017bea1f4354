"""FedEx-LoRA: what averaging LoRA's factors apart would lose goes into the frozen kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from fedfusion_jax.core import trees
from fedfusion_jax.core.adapters import RESIDUALS, A, B, layers_in, with_residuals
from fedfusion_jax.core.types import Anatomy, Model, Path, Setup, Tree, Variables
from fedfusion_jax.errors import InputError
from fedfusion_jax.round.reports import merged
from fedfusion_jax.round.stages import Client, Proposal, Server
from fedfusion_jax.round.traffic import DOWN


def _kernels(variables: Variables) -> dict[Path, Any]:
    """Those that have adapters, by the paths of their residuals."""
    own = {layer: trees.at(variables["params"], layer) for layer in layers_in(variables)}
    if not own or not all("kernel" in layer for layer in own.values()):
        raise InputError("FedEx-LoRA needs the adapters of --lora RANK, or of ff.lora. Add them.")
    return {(RESIDUALS, *path, "kernel"): layer["kernel"] for path, layer in own.items()}


def _network(model: Model) -> Model:
    """`model` with a residual for each adapted kernel, which only the server changes."""

    def init(key: jax.Array, x: jax.Array) -> Variables:
        variables = model.init(key, x)
        return trees.joined(variables, jax.tree.map(jnp.zeros_like, _kernels(variables)))

    def anatomy(x: jax.Array) -> Anatomy:
        own, shapes = model.anatomy(x), jax.eval_shape(model.init, jax.random.key(0), x)
        return own._replace(fixed=(*own.fixed, *_kernels(shapes)))

    return model._replace(
        init=init,
        train=lambda variables, *given: model.train(with_residuals(variables), *given),
        predict=lambda variables, x: model.predict(with_residuals(variables), x),
        anatomy=anatomy,
    )


def _no_residuals(setup: Setup) -> Tree:
    flat = traverse_util.flatten_dict(setup.variables["params"])
    layers = [path[1:-1] for path in setup.anatomy.fixed if path[0] == RESIDUALS]
    if not all((*layer, name) in flat for layer in layers for name in (A, B)):
        raise InputError("Under FedEx-LoRA both factors train. Leave out trainable.")
    zeros = {(*p, "kernel"): jnp.zeros_like(flat[*p, A] @ flat[*p, B]) for p in layers}
    return traverse_util.unflatten_dict(zeros)


def _add_residuals(proposal: Proposal, residuals: Tree, key: jax.Array) -> tuple[Proposal, Tree]:
    if (weights := proposal.weights) is None:
        raise InputError(
            "FedEx-LoRA needs each client's factors and their weighted mean, which a robust or a "
            "private aggregator does not give. Use ffa-lora."
        )
    cohort, sizes = proposal.cohort, []
    # One that has missed a round is sent the whole sum, and not just the latest term's factors.
    up_to_date = cohort.present.sum() == cohort.population

    def add(path: Any, residual: jax.Array) -> jax.Array:
        own, mean = (trees.at(x["params"], path[:-1]) for x in (cohort.models, proposal.variables))
        a, b = (own[name] - mean[name][None] for name in (A, B))
        factors = min((len(weights) - 1) * (mean[A].size + mean[B].size), residual.size)
        sizes.append(jnp.where(up_to_date, float(factors), float(residual.size)) * a.itemsize)
        return residual + jnp.einsum("k,kir,kro->io", weights, a, b, precision="highest")

    residuals = traverse_util.path_aware_map(add, residuals)
    report = merged(proposal.report, {DOWN: cohort.present.sum() * sum(sizes)})
    variables = {**proposal.variables, RESIDUALS: residuals}
    return proposal._replace(variables=variables, report=report), residuals


def exact_residuals() -> Client:
    """Its server adds Σ w_k A_k B_k − (Σ w_k A_k)(Σ w_k B_k) to each kernel, and sends it down."""
    return Client(server=Server(_no_residuals, _add_residuals), network=_network)
