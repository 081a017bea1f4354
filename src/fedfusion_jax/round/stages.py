"""The five stages of a round, each an `init`/`update` pair of pure functions as in optax.

    sampler ──ids──▶ server.send ──▶ client ──▶ uplink ──▶ aggregator ──▶ server.update

`init(setup)` returns a stage's first state; for a client or an uplink, one client's. `update`
takes the stage's input and state, and returns its output and the next state. Every output has a
`report`. A stage's `remembers` lists the `Memory` parts that it reads.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from fedfusion_jax.core.trees import size_in_bytes
from fedfusion_jax.core.types import Anatomy, Model, Report, Scalar, Setup, Tree, Variables
from fedfusion_jax.round.batches import Batch
from fedfusion_jax.round.local import Hooks, Local
from fedfusion_jax.round.views import NOTHING, Broadcast, Cohort, Population, Reply, Total

Init = Callable[[Setup], Tree]


def no_state(setup: Setup) -> Tree:
    """The `init` of a stage that keeps nothing."""
    return ()


def unchanged(given: Any, state: Tree, key: jax.Array) -> tuple[Any, Tree]:
    """The `update` of a stage that hands on what it is given."""
    return given, state


def join_disclosures(*stages: Any) -> str:
    """Return the `discloses` of a stage that is composed of `stages`."""
    return "; ".join(dict.fromkeys(stage.discloses for stage in stages if stage.discloses))


class Memory(NamedTuple):
    """What the server has learnt of the clients, for its stages to read as `remembered[name]`."""

    name: str
    init: Init
    update: Callable[[Cohort, Tree, jax.Array], tuple[Report, Tree]]
    """`(cohort, state, key) -> (report, state)`, before the aggregator sees the cohort."""
    reads_inputs: bool = False  # as an aggregator may


class Selection(NamedTuple):
    """Who trains. An id that is repeated, offline or out of range leaves its place empty."""

    ids: jax.Array
    report: Report = NOTHING


class Sampler(NamedTuple):
    """Decides who trains."""

    init: Init
    update: Callable[[Population, Tree, jax.Array], tuple[Selection, Tree]]
    remembers: tuple[Memory, ...] = ()
    by_size: bool = False
    """Whether it draws clients in proportion to their sizes, so that their replies count alike."""
    discloses: str = ""
    """What the server learns through it besides model updates, as a noun phrase for the notes."""


def train_as_sent(variables: Variables, state: Tree, local: Local) -> tuple[Reply, Tree]:
    """The `update` of a client that trains the model that it is sent."""
    return local.train(variables), state


class Client(NamedTuple):
    """Decides what a client trains, returns and keeps. `ClientRule` builds one from hooks.

    No other stage can read its state. Until a client has trained, that state follows the model
    that it would be sent.
    """

    init: Init = no_state
    update: Callable[[Variables, Tree, Local], tuple[Reply, Tree]] = train_as_sent
    personalise: Callable[[Variables, Tree, Local], Variables] | None = None
    """`(variables, state, local) -> variables` that this client is scored with."""
    server: "Server | None" = None
    """The method's other half, which sends the client's extras and reads its messages."""
    hooks: Hooks = Hooks()
    network: Callable[[Model], Model] | None = None
    """Adds the layers that the method needs to the model."""
    paced: bool = False
    """Whether it stops training early, where it would otherwise be late or hold others up."""
    discloses: str = ""
    """What the server learns through it besides model updates, as a noun phrase for the notes."""


class Message(NamedTuple):
    """What leaves a client."""

    update: Variables  # as the server decodes it
    report: Report = NOTHING
    bytes: float | jax.Array | None = None  # of its encoding; by default, of the plain arrays


class Uplink(NamedTuple):
    """Decides what leaves a client. `uplinks.chain` joins several."""

    init: Init
    update: Callable[[Variables, Tree, Local], tuple[Message, Tree]]
    codes_messages: bool = False
    """Whether it is given a client's message too, as `update["message"]`. Else it goes whole."""

    def send(self, update: Tree, state: Tree, local: Local) -> tuple[Message, Tree]:
        """`self.update` for an `update` that may hold a message."""
        if self.codes_messages or "message" not in update:
            return self.update(update, state, local)
        rest, whole = dict(update), {"message": update["message"]}
        del rest["message"]
        sent, state = self.update(rest, state, local)
        size = None if sent.bytes is None else sent.bytes + size_in_bytes(whole)
        return sent._replace(update=sent.update | whole, bytes=size), state


class Aggregate(NamedTuple):
    """An aggregator's verdict on one cohort."""

    weights: jax.Array
    """`(cohort,)`. An absent client's is set to 0, and the rest are scaled to a sum of 1."""
    report: Report = NOTHING
    reduce: Callable[[jax.Array], jax.Array] | None = None
    """`(cohort, ...) -> (...)`, in place of the weighted mean of each array."""
    update: Variables | None = None
    """What to add to `cohort.start`, in place of either, for the collections that it names."""


class Aggregator(NamedTuple):
    """Sees each client's reply, and decides their weights, or any update."""

    init: Init
    update: Callable[[Cohort, Tree, jax.Array], tuple[Aggregate, Tree]]
    reads_labels: bool = False
    """Whether it needs `Cohort.label_counts`, which no real server has."""
    robust: bool = False
    """Whether it compares whole models, and counts clients alike."""
    remembers: tuple[Memory, ...] = ()
    reads_inputs: bool = False
    """Whether clients must send the moments of their normalisation layers' inputs."""

    @property
    def private(self) -> bool:
        return False


class SumAggregator(NamedTuple):
    """Sees only the sums of the replies, as under secure aggregation, and may change them.

    The round adds them up as it goes, so its memory does not grow with the cohort.
    """

    init: Init = no_state
    update: Callable[[Total, Tree, jax.Array], tuple[Total, Tree]] = unchanged
    weight: Callable[[jax.Array], jax.Array] = lambda size: size
    """`size -> weight` of a client's update."""
    prepare: Callable[[Variables, Any, Tree], tuple[Variables, Any]] | None = None
    """`(update, message, state) -> (update, message)`, on the client, as clipping is."""
    private: bool = False
    """Whether it hides who took part. It then acts in a round without a usable client, too."""
    discount: Callable[[jax.Array], Scalar] = lambda staleness: 1.0
    """`staleness -> factor` on a client's update, which its weight does not make up for."""


class Proposal(NamedTuple):
    """The next global model, on its way through the server."""

    variables: Variables  # at first, the aggregate
    current: Variables  # the global model before this round
    cohort: Cohort  # under privacy, a `HiddenCohort`
    reduce: Callable[[jax.Array], jax.Array]  # the aggregator's mean of a `(cohort, ...)` array
    weights: jax.Array | None  # the clients', if the aggregate is their weighted mean
    message: Mapping[str, Tree]  # the sum of the clients' messages
    report: Report = NOTHING


class Server(NamedTuple):
    """Decides what clients are sent, and the next model. `servers.chain` joins several."""

    init: Init
    update: Callable[[Proposal, Tree, jax.Array], tuple[Proposal, Tree]]
    send: Callable[[Broadcast, Tree], Broadcast] = lambda broadcast, state: broadcast
    """`(broadcast, state) -> broadcast` for all clients, which starts as the global model."""
    remembers: tuple[Memory, ...] = ()
    send_to: Callable[[Broadcast, Tree, Local], Broadcast] | None = None
    """`(broadcast, state, local) -> broadcast` for the client `local.id`, who is scored with it.

    Whatever else it reads of `local` stands for a question that the server puts to that client.
    """
    discloses: str = ""
    """What the server learns through it besides model updates, as a noun phrase for the notes."""


class Timing(NamedTuple):
    """Decides when a round ends, by the simulated clock. `fedfusion_jax.timing` makes them."""

    deadline: Scalar | None = None
    over_select: float = 1.0
    concurrency: int | None = None  # makes the rounds asynchronous
    buffer: int | None = None  # the replies in such a round, if not the run's cohort
    whole_models: bool = False  # whether a stale model is taken as it is, and not as an update


class Calibration(NamedTuple):
    """A change to the model that is tested and saved, from sums over all clients' examples."""

    measure: Callable[[Model, Variables, Anatomy, Batch], Tree]
    """`(model, variables, anatomy, batch) -> sums`, on a client."""
    apply: Callable[[Variables, Anatomy, Tree], Variables]
    """`(variables, anatomy, total) -> variables`, on the server."""
    discloses: str
    """What the server learns from those sums, for the run's notes."""
