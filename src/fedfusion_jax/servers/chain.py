"""Several server parts as one."""

import jax

from fedfusion_jax.core.types import Setup, Tree
from fedfusion_jax.round.local import Local
from fedfusion_jax.round.reports import merged
from fedfusion_jax.round.stages import Proposal, Server, join_disclosures
from fedfusion_jax.round.views import NOTHING, Broadcast


def chain(**parts: Server) -> Server:
    """One server that applies `parts` in turn, and keeps each one's state under its name."""

    def init(setup: Setup) -> Tree:
        return {name: part.init(setup) for name, part in parts.items()}

    def update(proposal: Proposal, states: Tree, key: jax.Array) -> tuple[Proposal, Tree]:
        after, report = {}, proposal.report
        for number, (name, part) in enumerate(parts.items()):
            handed, own_key = proposal._replace(report=NOTHING), jax.random.fold_in(key, number)
            proposal, after[name] = part.update(handed, states[name], own_key)
            report = merged(report, proposal.report)
        return proposal._replace(report=report), after

    def send(broadcast: Broadcast, states: Tree) -> Broadcast:
        for name, part in reversed(parts.items()):
            broadcast = part.send(broadcast, states[name])
        return broadcast

    def send_to(broadcast: Broadcast, states: Tree, local: Local) -> Broadcast:
        for name, part in reversed(parts.items()):
            broadcast = part.send_to(broadcast, states[name], local) if part.send_to else broadcast
        return broadcast

    memories = tuple(memory for part in parts.values() for memory in part.remembers)
    personal = any(part.send_to for part in parts.values())
    discloses = join_disclosures(*parts.values())
    return Server(init, update, send, memories, send_to if personal else None, discloses)
