"""One client's part in a round: from the model that it is sent to the reply that arrives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.core import filters, trees
from fedfusion_jax.core.federation import FederatedData
from fedfusion_jax.core.objective import for_task, with_target_units
from fedfusion_jax.core.types import Frozen, Scalar, Setup, Tree, Variables
from fedfusion_jax.round import traffic
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.attack import Attackers
from fedfusion_jax.round.batches import Shard
from fedfusion_jax.round.local import Local, Trainer
from fedfusion_jax.round.reports import by_name, merged
from fedfusion_jax.round.state import State
from fedfusion_jax.round.views import Broadcast, Reply


def untrained(algorithm: Algorithm, setup: Setup) -> Tree:
    """What a client that has never trained holds, apart from its uplink's state."""
    own = {
        "client": algorithm.client.init(setup),
        "layers": {path: trees.at(setup.variables, path) for path in setup.anatomy.local},
    }
    return own | {"trained": jnp.zeros((), bool)} if jax.tree.leaves(own) else own


class Clients(NamedTuple):
    """What all the clients of one round, or of one test, have in common."""

    algorithm: Algorithm  # whose model takes only the arrays that train
    state: State
    data: FederatedData
    current: Variables  # those arrays of the global model
    broadcast: Broadcast  # what all are sent
    key: jax.Array

    @classmethod
    def of(
        cls,
        algorithm: Algorithm,
        state: State,
        data: FederatedData,
        key: jax.Array,
        testing: bool = False,
    ) -> "Clients":
        """Those of the round after `state`. In `testing` they get the global model as it is."""
        model, current = filters.set_aside(algorithm.model, state.variables, state.anatomy)
        plain = Broadcast(current, state.round + 1, testing=testing)
        sent = algorithm.server.send(plain, state.server["server"])
        sent = sent._replace(variables=current) if testing else sent
        return cls(algorithm._replace(model=model), state, data, current, sent, key)

    @property
    def attackers(self) -> Attackers:
        return Attackers.of(self.algorithm.attack, self.state.key, self.data.clients)

    def _local(self, client: jax.Array, sent: Broadcast) -> Local:
        algorithm, data, anatomy = self.algorithm, self.data, self.state.anatomy
        own, variables = trees.take(self.state.clients, client), sent.variables
        if "trained" in own:
            fresh = untrained(algorithm, Setup(variables, anatomy, data.clients))
            own = trees.select(own["trained"], {name: own[name] for name in fresh}, fresh)
            variables = trees.with_leaves(variables, own["layers"])
        shard, key = Shard.of(data.train, client), jax.random.fold_in(self.key, client)
        trainer = Trainer(
            algorithm.optimizer,
            algorithm.schedule(sent.round - 1) if algorithm.schedule else 1.0,
            algorithm.recipe,
            algorithm.client.hooks,
            own["client"],
            shard,
            key,
            None if sent.frozen is None else Frozen(sent.frozen, sent.variables["batch_stats"]),
            None if algorithm.aggregator.private else shard.size / data.train.size.mean(),
            data.target,
        )
        return Local(
            id=client,
            key=jax.random.fold_in(key, 2),
            round=sent.round,
            label_counts=data.label_counts[client],
            variables=variables,
            extras=by_name(sent.extras, "A server's extras"),
            memory=own["client"],
            model=with_target_units(for_task(algorithm.model, data.task), data.target),
            anatomy=anatomy,
            trainer=trainer,
        )

    def receive(self, client: jax.Array) -> tuple[Broadcast, Local]:
        """What the client is sent, and what it then knows."""
        sent = self.broadcast
        if send_to := self.algorithm.server.send_to:
            sent = send_to(sent, self.state.server["server"], self._local(client, sent))
        return sent, self._local(client, sent)

    def train(self, local: Local) -> tuple[Reply, Tree]:
        """The client's reply before it leaves, and the next state of its `Client` stage."""
        reply, memory = self.algorithm.client.update(local.variables, local.memory, local)
        reply, memory = self.algorithm.client.hooks.finish(reply, local.replace(memory=memory))
        return reply._replace(message=by_name(reply.message, "A client's message")), memory

    def answer(self, client: jax.Array, sent: Broadcast, local: Local) -> tuple[Reply, Tree]:
        """The client's reply as the server receives it, and all that the client keeps."""
        uplink, own = self.algorithm.uplink, trees.take(self.state.clients, client)
        reply, own["client"] = self.train(local)
        own["layers"] = {path: trees.at(reply.model, path) for path in own["layers"]}
        if "trained" in own:
            own["trained"] = jnp.ones((), bool)
        key = jax.random.fold_in(local.key, 1)
        reply = reply._replace(model=self.attackers.forged(client, reply.model, local.start, key))
        size = traffic.model_bytes(sent.variables, local.anatomy)
        up: Scalar = size + trees.size_in_bytes(reply.message)
        if uplink:
            update = optax.tree.sub(reply.model, sent.variables)
            update |= {"message": reply.message} if reply.message else {}
            local = local.replace(key=jax.random.fold_in(local.key, 0))
            coded, own["uplink"] = uplink.send(update, own["uplink"], local)
            decoded = dict(coded.update)
            message = decoded.pop("message", {})
            model = optax.apply_updates(sent.variables, decoded)
            reply = reply._replace(
                model=model, message=message, report=merged(reply.report, coded.report)
            )
            up = up if coded.bytes is None else coded.bytes
        counted = {traffic.UP: up, traffic.DOWN: size + trees.size_in_bytes(local.extras)}
        return reply._replace(report=merged(sent.report, reply.report, counted)), own

    def own_model(self, client: jax.Array) -> Variables:
        """The model that the client is scored with."""
        local, personalise = self.receive(client)[1], self.algorithm.client.personalise
        return personalise(local.variables, local.memory, local) if personalise else local.variables
