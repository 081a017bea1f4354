"""Group a grid's runs into jobs, each of which is one compiled program and one checkpoint."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen as nn, traverse_util
from tqdm import tqdm

from fedfusion_jax.aggregators.private import Mechanism, after_spending, amended, mechanism_of
from fedfusion_jax.core import trees
from fedfusion_jax.core.federation import FederatedData
from fedfusion_jax.core.trees import size_in_bytes
from fedfusion_jax.core.types import Model, Path, Tree, Variables
from fedfusion_jax.data import Dataset, federate, partition
from fedfusion_jax.engine import inheritance, memory
from fedfusion_jax.engine.disclosures import describe_disclosures
from fedfusion_jax.errors import keeping_warnings, warn
from fedfusion_jax.evaluation.scoring import evaluate
from fedfusion_jax.integrations.huggingface.transformers import load_pretrained
from fedfusion_jax.integrations.pretrained import read_encoding, read_variables
from fedfusion_jax.migrations import folders_2
from fedfusion_jax.models.adapter import adapt
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.first_state import init
from fedfusion_jax.round.play import make_round
from fedfusion_jax.round.state import State
from fedfusion_jax.settings import building, specs
from fedfusion_jax.settings.algorithms import PLANNED_AS, defaults_of
from fedfusion_jax.settings.config import TRACED, Config
from fedfusion_jax.settings.pretrained import is_pretrained

_STATE_BYTES_PER_JOB = 2**29
"""Fixed, and not read from the machine, so that any machine can resume the same jobs."""


class Point(NamedTuple):
    """One point of the grid, which has a run folder of its own."""

    name: str
    config: Config
    dataset: Dataset
    federations: dict[int, FederatedData]  # by seed
    start: Variables | None  # from `init_from`, or a pretrained model's own
    notes: list[str]
    warnings: list[str]  # those so far
    spent: Mapping[str, Any] | None = None  # the privacy that `start` has spent
    older: bool = False  # whether its folder was begun in format 1 or 2


class Lane(NamedTuple):
    """One algorithm under one seed of one point."""

    point: Point
    seed: int
    spec: str

    @property
    def data(self) -> FederatedData:
        return self.point.federations[self.seed]

    @property
    def options(self) -> dict[str, Any]:
        """Those of the algorithm and its parts, typed or resolved."""
        given = self.point.config.options[self.spec] | specs.split(self.spec)[1]
        beside = {*TRACED, specs.LABEL} - defaults_of(self.spec).keys()
        return {name: value for name, value in given.items() if name not in beside}

    @property
    def floats(self) -> list[str]:
        """The options that are real numbers, also if one was typed as a whole one."""
        defaults = defaults_of(self.spec)
        return [
            name
            for name, x in self.options.items()
            if type(x) is float or (type(x) is int and type(defaults.get(name)) is float)
        ]

    def kind(self, traced: Collection[str]) -> str:
        """What two lanes' algorithms have in common if they differ only in traced values."""
        (name, typed), options = specs.split(self.spec), self.options
        fixed = [(k, repr(x)) for k, x in options.items() if k not in traced]
        return repr((name, sorted(typed.keys() & options.keys()), sorted(traced), sorted(fixed)))


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """Lanes that differ only in the seed, the `TRACED` settings and the `varied` options."""

    model: Model
    lanes: tuple[Lane, ...]
    varied: tuple[str, ...] = ()

    @property
    def spec(self) -> str:
        return self.lanes[0].spec

    @property
    def config(self) -> Config:
        return self.lanes[0].point.config

    @property
    def name(self) -> str:
        """The name of the checkpoint folder, which stays when the algorithm's epsilon is raised."""
        members = [f"{lane.point.name}/{lane.seed}" for lane in self.lanes]
        others = [lane.spec for lane in self.lanes if lane.spec != self.spec]
        first = self.config.options.get(self.spec, {}).get(PLANNED_AS, self.spec)
        return hashlib.sha256("\n".join([first, *members, *others]).encode()).hexdigest()[:12]

    def traced(self, lane: Lane) -> Tree:
        """The values in which a lane's algorithm may differ from the others'."""
        options = {name: float(x) for name, x in lane.options.items() if name in self.varied}
        return {**building.training_of(lane.point.config, lane.spec), "options": options}

    @property
    def rate(self) -> float:
        """The share of the clients that a round asks for."""
        clients = self.lanes[0].data.clients
        return (self.config.clients_per_round or clients) / clients

    def get_mechanism(self) -> Mechanism | None:
        """Return the algorithm's privacy mechanism, if any, with the δ of the job's clients."""
        mechanism = mechanism_of(self.algorithm())
        return mechanism and mechanism.resolve_delta(self.lanes[0].data.clients)

    @property
    def needs_secret(self) -> bool:
        algorithm = self.algorithm()
        mechanism = mechanism_of(algorithm)
        return algorithm.aggregator.private and (not mechanism or mechanism.noise_seed is None)

    @property
    def points(self) -> list[Point]:
        return list({lane.point.name: lane.point for lane in self.lanes}.values())

    def listening(self) -> contextlib.AbstractContextManager[None]:
        """Keep the warnings that arise meanwhile with this job's points."""
        return keeping_warnings(*(point.warnings for point in self.points))

    def algorithm(self, traced: Tree = None) -> Algorithm:
        config = dataclasses.replace(self.config, batch_size=self.batch_size)
        algorithm = building.algorithm_for(config, self.spec, self.model, traced)
        point = self.lanes[0].point
        # The noise of format 2 came from the seed, just as it does with this noise_seed.
        return (
            amended(algorithm, noise_seed=0)
            if point.older
            else after_spending(algorithm, point.spent)
        )

    @functools.cached_property
    def batch_size(self) -> int:
        """No more than the largest client holds, since the rest would always be padding."""
        algorithm = building.algorithm_for(self.config, self.spec, self.model)
        sizes = np.array([lane.data.train.size for lane in self.lanes])
        largest = (sizes.sum(1) if algorithm.pools_clients else sizes).max()
        return int(np.clip(largest, 1, self.config.batch_size))

    @functools.cached_property
    def shapes(self) -> State:
        """One lane's state as shapes. Working them out refuses a model that does not suit."""
        lane = self.lanes[0]  # its data is not traced, so that `init` can check the clients' sizes

        def first(traced: Tree, start: Variables | None) -> State:
            return init(jax.random.key(0), self.algorithm(traced), lane.data, start)

        return jax.eval_shape(first, self.traced(lane), lane.point.start)

    @functools.cached_property
    def base(self) -> dict[Path, np.ndarray]:
        """The frozen arrays under a fine-tuning. All lanes share them, and no state holds them."""
        if not (self.config.lora or is_pretrained(self.config.model)):
            return {}
        start = traverse_util.flatten_dict(self.lanes[0].point.start or {})
        fixed = {path: trees.at(self.shapes.variables, path) for path in self.shapes.anatomy.fixed}
        return {
            path: np.asarray(start[path], like.dtype)
            for path, like in fixed.items()
            if path in start and start[path].shape == like.shape
        }

    def without_base(self, state: State) -> State:
        return state.replace(variables=trees.without(state.variables, self.base))


def _once(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, cached. Every call gives the warnings that the first gave."""

    @functools.cache
    def first(*arguments: Any) -> tuple[Any, list[str]]:
        heard: list[str] = []
        with keeping_warnings(heard):
            return function(*arguments), heard

    def again(*arguments: Any) -> Any:
        result, heard = first(*arguments)
        for message in list(heard):
            warn(message)
        return result

    return again


def has_privacy(config: Config) -> bool:
    """Whether any algorithm is private. That decides the encoding, so there is no model yet."""
    stand_in = adapt(nn.Dense(1))
    algorithms = (building.algorithm_for(config, spec, stand_in) for spec in config.algorithm)
    return any(algorithm.aggregator.private for algorithm in algorithms)


def _federate(profiles: str | None, *arguments: Any) -> FederatedData:
    return federate(*arguments, profiles=profiles)


def _first_model(init_from: str | None, base: str | None, dataset: Dataset) -> Variables | None:
    """That of `init_from`, with whatever it lacks from the pretrained transformer at `base`."""
    given = read_variables(init_from, dataset, base) if init_from else None
    if base is None:
        return given
    stock = load_pretrained(base).network(dataset)[1]
    own, arrays = map(traverse_util.flatten_dict, (stock, given or {}))
    kept = {p: x for p, x in arrays.items() if p[1] != "output" or x.shape == np.shape(own.get(p))}
    if len(kept) < len(arrays):
        warn(f"The output layer of {init_from} does not suit this data, and is not used.")
    return trees.joined(stock, kept)


def loader(lenient: bool = False) -> Callable[..., Dataset]:
    """`building.load_dataset`, which reads a source once, whatever is held out of it."""
    read = _once(functools.partial(building.load_dataset, lenient=lenient))
    hold_out = _once(Dataset.validation_split)

    def load(source: Config, *options: Any) -> Dataset:
        whole = read(dataclasses.replace(source, validation=None), *options)
        return hold_out(whole, source.validation) if source.validation else whole

    return load


def load_points(
    grid: Mapping[str, Config],
    older: bool = False,
    load: Callable[..., Dataset] | None = None,
    resumed: inheritance.ResumedPrivacy | None = None,
) -> list[Point]:
    """Load and deal the data of every point, each distinct data set and split once.

    `older` is for resuming a folder that was begun in format 1 or 2. `load` is a `loader`
    that has read the data before. `resumed` is what the directory of a resumed run stores.
    """
    dataset_of, deal = load or loader(), _once(_federate)
    start_of, inherit_privacy = _once(_first_model), _once(inheritance.inherit_privacy)
    points, checked = [], set()
    for name, config in grid.items():
        heard: list[str] = []
        with keeping_warnings(heard):
            private = not older and has_privacy(config)
            stored = read_encoding(config.init_from, config.task) if config.init_from else None
            dataset = dataset_of(building.source_of(config), stored, private, older)
            config = building.resolve(config, dataset)
            sizes = config.clients, config.examples_per_client
            split = (config.profiles, dataset, config.partition, *sizes)
            if partition.parse(str(config.partition)).shift and split not in checked:
                checked.add(split)
                memory.check_copies(
                    str(config.partition), deal(*split, config.seeds[0]), len(config.seeds)
                )
            seeds = tqdm(config.seeds, "dealing", leave=False, unit="seed", delay=5)
            federations = {seed: deal(*split, seed) for seed in seeds}
            base = config.model if is_pretrained(config.model) else None
            start = start_of(config.init_from, base, dataset)
            if not private:
                spent = None
            elif resumed and name in resumed.records:
                spent = resumed.records[name]
            elif resumed and resumed.has_truncated_noise:
                spent = inheritance.revoke_guarantee(config.init_from)
            else:
                spent = inherit_privacy(config.init_from, dataset, config.init_data == "public")
        notes = [*dataset.notes, *[folders_2.NOTE] * older]
        points.append(Point(name, config, dataset, federations, start, notes, heard, spent, older))
    return points


def traceable(model: Model, lane: Lane, names: Sequence[str]) -> tuple[str, ...]:
    """Those of these options that may be traced. One that sets a shape, say, may not."""

    def can_trace(*varied: str) -> bool:
        job, config = Job(model, (lane,), varied), lane.point.config

        def try_out(traced: Tree, data: FederatedData) -> Tree:
            algorithm = job.algorithm(traced)
            play = make_round(algorithm, clients_per_round=config.clients_per_round)
            state, _ = play(init(jax.random.key(0), algorithm, data), data)
            return evaluate(algorithm, state, data)

        try:
            jax.eval_shape(try_out, job.traced(lane), lane.data)
        except Exception:  # a fault that has another cause shows again when the job is traced
            return False
        return True

    if not names or can_trace(*names):
        return tuple(names)
    return tuple(filter(can_trace, names)) if names[1:] else ()


def grouped[Item](items: Sequence[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """The items that have each key, in the order in which the keys first come."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _jobs_of(model: Model, lanes: Sequence[Lane]) -> list[Job]:
    """The fewest jobs for lanes whose points differ only in the `TRACED` settings."""

    @functools.cache
    def family(spec: str) -> Hashable:
        lane = lanes[0]._replace(spec=spec)
        # Checkpoints of format 2, and the budgets of privacy, go by one algorithm's text.
        alone = lane.point.older or Job(model, (lane,)).algorithm().aggregator.private
        return spec if alone else lane.kind(lane.floats)

    jobs = []
    for alike in grouped(lanes, lambda lane: family(lane.spec)):
        options = [lane.options for lane in {lane.spec: lane for lane in alike}.values()]
        differing = [name for name in alike[0].floats if len({x[name] for x in options}) > 1]
        varied = traceable(model, alike[0], differing)
        groups = grouped(alike, functools.partial(Lane.kind, traced=varied))
        jobs += [Job(model, tuple(group), varied) for group in groups]
    return jobs


def plan_jobs(points: list[Point]) -> list[Job]:
    def untraced(point: Point) -> Config:
        return dataclasses.replace(point.config, lr=0, momentum=0, weight_decay=0)

    jobs = []
    for members in grouped(points, untraced):
        config = members[0].config
        with keeping_warnings(*(point.warnings for point in members)):
            model = building.build_model(config, members[0].dataset)
        lanes = [
            Lane(point, seed, spec)
            for spec in config.algorithm
            for point in members
            for seed in config.seeds
        ]
        for whole in _jobs_of(model, lanes):
            with whole.listening():
                size = size_in_bytes(whole.without_base(whole.shapes))
            most = max(1, _STATE_BYTES_PER_JOB // size)
            algorithm = whole.algorithm()
            for point, _, spec in whole.lanes:
                label = specs.label(spec)
                point.notes.extend(describe_disclosures(label, algorithm, whole.shapes.anatomy))
            starts = range(0, len(whole.lanes), most)
            parts = [dataclasses.replace(whole, lanes=whole.lanes[i : i + most]) for i in starts]
            jobs += parts if parts[1:] else [whole]
    return jobs
