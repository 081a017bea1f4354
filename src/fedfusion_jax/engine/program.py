"""A job as one compiled function that takes all its lanes through a stretch of rounds."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from fedfusion_jax.core import trees
from fedfusion_jax.core.chacha import WORDS
from fedfusion_jax.core.federation import FederatedData
from fedfusion_jax.core.types import Tree
from fedfusion_jax.engine import cache
from fedfusion_jax.engine.devices import return_free_memory
from fedfusion_jax.engine.jobs import Job
from fedfusion_jax.engine.layout import lay_out
from fedfusion_jax.engine.packing import Packed, unpack
from fedfusion_jax.errors import keeping_warnings, warn
from fedfusion_jax.evaluation.scoring import Scores, measure
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.cohort import Participation
from fedfusion_jax.round.first_state import init
from fedfusion_jax.round.placement import Placement
from fedfusion_jax.round.play import play_round
from fedfusion_jax.round.state import History, State
from fedfusion_jax.settings import building
from fedfusion_jax.settings.plugins import is_plugin
from fedfusion_jax.simulation.scan import only_if

MOST_ROUNDS = 50
"""The most rounds in one call."""

Rows = tuple[Packed, Packed]
"""A history's metrics, after all its other entries."""


class Span(NamedTuple):
    """What one call plays. These are arguments of the program, so none makes it compile again."""

    start: Any
    stop: Any
    last: Any  # the round that ends a lane, and is tested
    seconds: Any  # and the simulated time that does
    eval_from: Any
    lanes: Any  # how many matter; the others may be left as they are


def _columns(job: Job) -> list[tuple[jax.Array, ...]]:
    """Each array of the data for every lane, or once if they share it, as they do the examples."""
    columns = zip(*(jax.tree.leaves(lane.data) for lane in job.lanes), strict=True)
    return [column[:1] if all(x is column[0] for x in column) else column for column in columns]


def signature(job: Job) -> Hashable:
    """What jobs have in common if one program serves them, as it may for several partitions."""
    lane = job.lanes[0]
    apart: Any = {"partition": None, "profiles": None, "seeds": (), "algorithm": (), "options": {}}
    settings = dataclasses.replace(job.config, rounds=1, lr=0, momentum=0, weight_decay=0, **apart)
    arrays = tuple((len(column), column[0].shape, column[0].dtype) for column in _columns(job))
    data = jax.tree.structure(lane.data), arrays, len(job.lanes), job.batch_size
    return settings, lane.kind(job.varied), data


def _traced(job: Job) -> Tree:
    return jax.tree.map(lambda *values: np.array(values, "f"), *map(job.traced, job.lanes))


class Program:
    """The compiled rounds of `job`, and of any other job of the same `signature`.

    States here have a leading axis over the job's lanes, and hold their keys as plain data.
    They lack the job's `base`, which is an argument of the program as the data is.
    """

    def __init__(
        self, job: Job, devices: Sequence[Any], chunk: int | None = None, replay: bool = False
    ) -> None:
        self.job = job
        self._participation = Participation(job.config.clients_per_round, job.config.online)
        self._participation.cohort_size(job.lanes[0].data.clients)
        self._lanes, self._clients = lay_out(job, devices, chunk, replay)
        self._everywhere = Placement(devices)
        self._sharding = NamedSharding(self._everywhere.mesh, PartitionSpec())
        self._stacked = [len(column) > 1 for column in _columns(job)]
        self._warnings: list[str] = []

    def _lane_data(self, leaves: list[jax.Array], lane: jax.Array) -> FederatedData:
        own = [x[lane] if stacked else x for x, stacked in zip(leaves, self._stacked, strict=True)]
        return jax.tree.unflatten(jax.tree.structure(self.job.lanes[0].data), own)

    def _lower(self, function: Callable[..., Tree], *arguments: Tree, **options: Any) -> Any:
        """`function` for `jax.jit` with these `options`. It will take each argument's leaves."""
        job, structures = self.job, [jax.tree.structure(x) for x in arguments]

        @functools.wraps(function)
        def of_leaves(*leaves: list[jax.Array]) -> Tree:
            return function(*map(jax.tree.unflatten, structures, leaves))

        jitted, leaves = jax.jit(of_leaves, **options), [jax.tree.leaves(x) for x in arguments]
        # A user's file may import or read anything, so what it gives cannot be known beforehand.
        own = is_plugin(repr((job.config, signature(job))))
        if not own and set(self._everywhere.devices) <= set(jax.local_devices()):
            point = job.lanes[0].point
            module = building.module_for(job.config, point.dataset)
            facts = signature(job), module, point.spent, point.older, self._lanes, self._clients
            known = cache.traced(jitted, leaves, function.__name__, structures, facts)
            jitted = jax.jit(known, **options)
        return jitted.lower(*leaves)

    @staticmethod
    def _beginnings(job: Job) -> tuple[Tree, ...]:
        seeds, lane = np.array([lane.seed for lane in job.lanes], np.uint32), job.lanes[0]
        return seeds, _traced(job), lane.data, lane.point.start

    @functools.cached_property
    def _first_states(self) -> jax.stages.Compiled:
        def first(seed: jax.Array, traced: Tree, data: FederatedData, start: Tree) -> Tree:
            state = init(jax.random.key(seed), self.job.algorithm(traced), data, start)
            state = self.job.without_base(state)
            return jax.tree.leaves(state.replace(key=jax.random.key_data(state.key)))

        each = jax.vmap(first, (0, 0, None, None))
        return self._lower(each, *self._beginnings(self.job)).compile()

    @functools.cached_property
    def shapes(self) -> State:
        one = self.job.without_base(self.job.shapes)
        one = one.replace(key=jax.eval_shape(jax.random.key_data, one.key))
        lanes = len(self.job.lanes)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((lanes, *x.shape), x.dtype), one)

    def first_states(self, job: Job | None = None) -> State:
        leaves = self._first_states(*map(jax.tree.leaves, self._beginnings(job or self.job)))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), leaves)

    def _has_ended(self, state: State, span: Span) -> jax.Array:
        ended = state.round >= span.last
        if self.job.config.seconds:
            ended |= state.server["clock"]["seconds"] >= span.seconds
        return ended

    def _play_and_test(
        self, algorithm: Algorithm, data: FederatedData, base: Tree, span: Span, state: State
    ) -> tuple[State, jax.Array, Rows, Packed]:
        """The next state, whether it was tested, the history's row, and the `Scores`."""

        def whole(state: State) -> State:
            return state.replace(variables=trees.joined(state.variables, base))

        state, info = play_round(algorithm, self._participation, self._clients, whole(state), data)
        state = self.job.without_base(state)
        due = (state.round % self.job.config.eval_every == 0) & (state.round >= span.eval_from)
        due |= self._has_ended(state, span)

        def test() -> tuple[Packed, Packed]:
            metrics, by_client = measure(algorithm, self._clients, whole(state), data)
            return Packed.of(metrics.scores), Packed.of(by_client | metrics.examples)

        metrics, scores = only_if(due, test)
        return state, due, (Packed.of(vars(info) | {"evaluated": due}), metrics), scores

    def _advance(
        self,
        states: State,
        leaves: list[jax.Array],
        base: Tree,
        traced: Tree,
        secrets: Tree,
        span: Span,
    ) -> tuple[State, Rows, Packed]:
        count = len(self.job.lanes)

        def run(slot: jax.Array) -> tuple[State, Rows, Packed]:
            lane, rows = jnp.minimum(slot, count - 1), span.stop - span.start
            if self._lanes.chunk == 1:  # lanes run one after another, so a spare one can be skipped
                rows = jnp.where(slot < span.lanes, rows, 0)
            state = trees.take(states, lane)
            state = state.replace(key=jax.random.wrap_key_data(state.key))
            state = state.replace(secret=trees.take(secrets, lane))
            if not self.job.config.seconds:
                # The round is the same in all lanes; left unbatched, skipped tests cost nothing.
                state = state.replace(round=span.start)
            algorithm = self.job.algorithm(trees.take(traced, lane))
            data = self._lane_data(leaves, lane)
            play = jax.jit(functools.partial(self._play_and_test, algorithm))

            # A scan whose length is set when it is called, so that no stretch recompiles.
            def step(carry: Tree) -> Tree:
                row, state, history, latest = carry
                state, due, entry, scores = play(data, base, span, state)
                history = jax.tree.map(lambda a, b: a.at[row].set(b), history, entry)
                return row + 1, state, history, trees.select(due, scores, latest)

            *_, entry, scores = jax.eval_shape(play, data, base, span, state)
            blank = jax.tree.map(lambda x: jnp.zeros((MOST_ROUNDS, *x.shape), x.dtype), entry)
            first = jnp.zeros((), jnp.int32), state, blank, jax.tree.map(jnp.zeros_like, scores)
            _, state, history, scores = jax.lax.while_loop(
                lambda carry: (carry[0] < rows) & ~self._has_ended(carry[1], span), step, first
            )
            return state.replace(key=jax.random.key_data(state.key), secret=None), history, scores

        if count == 1:
            return jax.tree.map(lambda x: x[None], run(jnp.zeros((), int)))
        table = self._lanes.deal(jnp.ones(count))
        return self._lanes.in_order(table, self._lanes.map(run, self._lanes.mine(table)), count)

    @staticmethod
    def _span(job: Job, start: int, stop: int, **changes: float) -> Span:
        config = job.config
        usual = config.rounds, config.seconds or 0, config.eval_from, len(job.lanes)
        span = Span(start, stop, *usual)._replace(**changes)
        return Span(
            *(np.array(x, "f" if k == "seconds" else "i") for k, x in span._asdict().items())
        )

    def place(self, tree: Tree) -> Tree:
        """A whole copy on every device of every process."""

        def put(leaf: Any) -> jax.Array:
            if self._sharding.is_fully_addressable:
                return jax.device_put(leaf, self._sharding)
            values = np.asarray(leaf)
            return jax.make_array_from_callback(values.shape, self._sharding, values.__getitem__)

        return jax.tree.map(put, tree)

    @functools.cached_property
    def lowered(self) -> jax.stages.Lowered:
        """The traced program. Tracing finds what is wrong with a model or a user's rule."""
        lanes = len(self.job.lanes)
        leaves = [
            jax.ShapeDtypeStruct((lanes,) * (len(column) > 1) + column[0].shape, column[0].dtype)
            for column in _columns(self.job)
        ]

        def advance(*arguments: Tree) -> Tree:
            states, history, scores = self._everywhere.spread(self._advance)(*arguments)
            return jax.tree.leaves(states), [x.plain() for x in (*history, scores)]

        whole = {"in_shardings": self._sharding, "out_shardings": self._sharding}
        secrets = np.zeros((lanes, WORDS), np.uint32) if self.job.needs_secret else None
        span = self._span(self.job, 0, 0)
        arguments = self.shapes, leaves, self.job.base, _traced(self.job), secrets, span
        precision = self.job.config.precision  # without one, JAX's own setting holds
        with (
            jax.default_matmul_precision(precision) if precision else contextlib.nullcontext(),
            keeping_warnings(self._warnings),
        ):
            return self._lower(advance, *arguments, donate_argnums=0, **whole)

    @functools.cached_property
    def _compiled(self) -> jax.stages.Compiled:
        compiled = self.lowered.compile()
        return_free_memory()
        return compiled

    @property
    def scratch_bytes(self) -> int:
        """What each call allocates afresh on a device, beside the states."""
        return getattr(self._compiled.memory_analysis(), "temp_size_in_bytes", 0)

    def compile(self, secrets: np.ndarray | None = None, job: Job | None = None) -> Any:
        """`(states, start, stop) -> (states, history, scores)`, which uses up the states given.

        It plays rounds `start + 1` to `stop`, at most `MOST_ROUNDS`, and its keywords change the
        `Span`. The history is on the host, with axes (lanes, rounds). So are the latest test's
        scores, if any, as (lanes, clients). Under `seconds` each lane goes on from its own round,
        and once it has ended its rows are blank, with a `round` of 0.

        `secrets` are the lanes', for a private algorithm, and None for any other. They are an
        argument of the program, so neither it nor a state holds them.
        """
        own, compiled = job or self.job, self._compiled
        for message in self._warnings:  # they hold for each job
            warn(message)
        leaves = [np.stack(column) if column[1:] else column[0] for column in _columns(own)]
        arguments = self.place((leaves, own.base, _traced(own), secrets))

        def advance(
            states: State, start: int, stop: int, **changes: float
        ) -> tuple[State, History, Scores]:
            span = self.place(self._span(own, start, stop, **changes))
            results = compiled(*map(jax.tree.leaves, (states, *arguments, span)))
            leaves, packed = jax.block_until_ready(results)
            entries, metrics, scores = (unpack(*x) for x in packed)
            states = jax.tree.unflatten(jax.tree.structure(states), leaves)
            history = History(**entries, metrics=metrics)
            played = np.asarray(history.round).any(0).sum()
            history = jax.tree.map(lambda x: np.array(np.asarray(x)[:, :played]), history)
            return (
                states,
                history,
                jax.tree.map(np.array, scores) if history.evaluated.any() else {},
            )

        return advance
