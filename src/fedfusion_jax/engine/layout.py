"""How a job's lanes and clients are spread over the devices, so that they fit in memory."""

from collections.abc import Sequence
from typing import Any

from fedfusion_jax.core import trees
from fedfusion_jax.engine import memory
from fedfusion_jax.engine.devices import from_each_process
from fedfusion_jax.engine.jobs import Job
from fedfusion_jax.errors import warn
from fedfusion_jax.round.placement import Placement


def _even_chunks(tasks: int) -> list[int]:
    """The sizes that waste least for each number of chunks, from the largest."""
    return sorted({-(-tasks // count) for count in range(1, tasks + 1)}, reverse=True)


def lay_out(
    job: Job, devices: Sequence[Any], chunk: int | None, replay: bool = False
) -> tuple[Placement, Placement]:
    """The placement of the lanes, and of each lane's clients; or an error if nothing fits."""
    config, data, lanes = job.config, job.lanes[0].data, len(job.lanes)
    algorithm = job.algorithm()
    buffer = algorithm.timing and algorithm.timing.buffer
    cohort = 1 if algorithm.pools_clients else buffer or config.clients_per_round or data.clients
    needs = memory.estimate(
        algorithm, job.shapes, [lane.data for lane in job.lanes], cohort, job.batch_size, replay
    )
    base = trees.size_in_bytes(job.base)
    needs = needs._replace(data=needs.data + base, state=needs.state - 2 * base)
    free = int(from_each_process([memory.free_bytes(devices)]).min())
    on_cpu = devices[0].platform == "cpu"

    def busy(tasks: int) -> float:
        return tasks / (-(-tasks // len(devices)) * len(devices))

    def spare(split: int, chunk: int) -> int:
        return memory.spare_bytes(needs, lanes, split, chunk, free)

    # Whole lanes need no exchange in a round and fit no VAE twice, so they win near ties.
    least = min(chunk or 1, cohort)
    by_lane = lanes > 1 and spare(1, least) >= 0 and busy(lanes) >= 0.7 * busy(cohort)
    split = 1 if by_lane else len(devices)
    slots = -(-cohort // split)
    sizes = [min(least, slots)] if chunk or on_cpu else _even_chunks(slots)
    clients_at_once = next((size for size in sizes if spare(split, size) >= 0), None)
    if clients_at_once is None and not replay and needs.replayable:
        placements = lay_out(job, devices, chunk, replay=True)
        warn(
            "The cohort's models do not fit in memory, so its clients train twice a round, as "
            "under --replay. The method is the same. Lower --clients-per-round to save that time."
        )
        return placements
    if clients_at_once is None:
        raise memory.too_large(needs, lanes, split, sizes[-1], free)
    lanes_at_once = 1
    if not on_cpu and clients_at_once == slots:
        own = -(-lanes // (len(devices) if by_lane else 1))
        room = 1 + spare(split, slots) // sum(needs.parts(1, split, slots)[1:])
        lanes_at_once = next(size for size in _even_chunks(own) if size <= room)
    return (
        Placement(devices if by_lane else (), lanes_at_once),
        Placement(() if by_lane else devices, clients_at_once, replay),
    )
