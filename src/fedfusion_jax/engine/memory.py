"""What a job needs in memory, worked out from shapes before anything is compiled."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedfusion_jax.core.federation import FederatedData, as_inputs
from fedfusion_jax.core.filters import set_aside
from fedfusion_jax.core.trees import size_in_bytes
from fedfusion_jax.core.types import Tree
from fedfusion_jax.errors import InputError
from fedfusion_jax.resources import get_available_memory
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.placement import even_chunk
from fedfusion_jax.round.stages import SumAggregator
from fedfusion_jax.round.state import State
from fedfusion_jax.round.waiting import held_bytes

_USABLE = 0.85  # of the free memory; the rest is for the compiler and what the estimate misses


class Needs(NamedTuple):
    """Bytes on each device."""

    data: int  # the examples, with a copy for each seed of those that the partition changes
    state: int  # one seed's
    reply: int  # one client's model, on the device that trained it
    gathered: int  # what every device needs of it
    client: int  # one client in training: weights, gradients, optimiser state, activations
    clients: int  # in a cohort
    replayable: bool = False  # whether `replay` would spare the replies

    def cohort(self, devices: int, chunk: int) -> int:
        """The replies, with the spare places that fill each device's last chunk."""
        slots = -(-self.clients // devices)
        chunk = even_chunk(slots, chunk)
        return -(-slots // chunk) * chunk * (self.reply + devices * self.gathered)

    def parts(self, seeds: int, devices: int, chunk: int) -> tuple[int, int, int, int]:
        """With `seeds` states held and one running, `chunk` clients at a time."""
        return self.data, seeds * self.state, self.cohort(devices, chunk), chunk * self.client


def data_bytes(federations: Sequence[FederatedData]) -> int:
    """An array that they share counts once; any other for each, and again for the one running."""
    columns = zip(*map(jax.tree.leaves, federations), strict=True)
    return sum(
        size_in_bytes(first) * (1 if all(x is first for x in others) else len(others) + 2)
        for first, *others in columns
    )


def estimate(
    algorithm: Algorithm,
    state: State,
    federations: Sequence[FederatedData],
    cohort: int,
    batch_size: int,
    replay: bool = False,
) -> Needs:
    """`state` holds shapes. There is one of `federations` for each seed."""
    data = federations[0]

    def saved_for_gradient(whole: Tree, x: jax.Array) -> Tree:
        model, variables = set_aside(algorithm.model, whole, state.anatomy)

        def outputs(params: Tree) -> jax.Array:
            mask, key = jnp.ones(len(x), bool), jax.random.key(0)
            return model.train({**variables, "params": params}, as_inputs(x), mask, key, None)[0]

        return jax.vjp(outputs, variables["params"])[1]

    batch = jax.ShapeDtypeStruct((batch_size, *data.train.x.shape[1:]), data.train.x.dtype)
    saved = jax.tree.leaves(jax.eval_shape(saved_for_gradient, state.variables, batch))
    weight_shapes = {x.shape for x in jax.tree.leaves(state.variables)}
    activations = [x for x in saved if x.shape not in weight_shapes]
    moving = set_aside(algorithm.model, state.variables, state.anatomy)[1]
    weights = size_in_bytes(moving)  # frozen arrays are held once, in the state
    # XLA fuses about half of what JAX saves away, and a layer at work needs some spare arrays.
    largest = max(map(size_in_bytes, activations + jax.tree.leaves(moving)))
    working = size_in_bytes(activations) // 2 + 4 * largest
    own = size_in_bytes(state.clients) // data.clients
    robust = getattr(algorithm.aggregator, "robust", False)
    stacked = algorithm.server.send_to or (algorithm.attack and algorithm.attack.collude)
    summed = isinstance(algorithm.aggregator, SumAggregator)
    summed &= not (stacked or algorithm.memories or algorithm.client.server)
    replayable = not (stacked or robust or summed)
    summed |= replay and replayable
    held = weights if stacked or robust else held_bytes(moving, cohort)
    return Needs(
        data=data_bytes(federations),
        state=2 * size_in_bytes(state),
        reply=own + (0 if summed else held),
        gathered=2 * (own + robust * weights),
        client=3 * weights + working,
        clients=cohort,
        replayable=replayable,
    )


def free_bytes(devices: Sequence[Any]) -> int:
    """The memory that each device can count on."""
    local = [device for device in devices if device.process_index == jax.process_index()]
    if (stats := local[0].memory_stats()) and "bytes_limit" in stats:
        return int(stats["bytes_limit"] - stats.get("bytes_in_use", 0))
    return get_available_memory() // len(local)


def spare_bytes(needs: Needs, seeds: int, devices: int, chunk: int, free: int) -> int:
    """What is left of `free`; negative if the job does not fit."""
    return int(_USABLE * free) - sum(needs.parts(seeds, devices, chunk))


def too_large(needs: Needs, seeds: int, devices: int, chunk: int, free: int) -> InputError:
    advice = (
        "the data and any frozen base: use fewer or smaller examples, a smaller model, or with "
        "rotate or noise fewer --seeds a run",
        "the state kept between rounds: lower --clients or --concurrency",
        "the models that the cohort returns: lower --clients-per-round",
        f"training: lower {'--chunk' if chunk > 1 else '--batch-size'}",
    )
    parts = dict(zip(advice, needs.parts(seeds, devices, chunk), strict=True))
    largest = max(parts, key=parts.__getitem__)
    return InputError(
        f"This run needs about {sum(parts.values()) / 1e9:.1f} GB on each of {devices} device(s), "
        f"and {_USABLE * free / 1e9:.1f} GB is usable. The largest part, "
        f"{parts[largest] / 1e9:.1f} GB, is {largest}."
    )


def check_copies(partition: str, first: FederatedData, seeds: int) -> None:
    """Refuse a partition that changes the features, before it copies them for too many seeds."""
    each = size_in_bytes((first.train.x, first.test.x))
    if (seeds - 1) * each > (usable := _USABLE * free_bytes(jax.local_devices()[:1])):
        raise InputError(
            f"The partition {partition} makes a copy of the features for each seed: "
            f"{seeds * each / 1e9:.1f} GB for {seeds} seeds, and {usable / 1e9:.1f} GB is usable. "
            f"Use fewer --seeds a run."
        )
