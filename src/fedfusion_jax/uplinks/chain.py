"""Several uplinks as one."""

import jax

from fedfusion_jax.core.types import Tree, Variables
from fedfusion_jax.round.local import Local
from fedfusion_jax.round.reports import merged
from fedfusion_jax.round.stages import Message, Uplink


def chain(*links: Uplink) -> Uplink:
    """One uplink that passes an update through `links` in turn, each with a key of its own.

    The last link's message is the one that travels, so a compressor goes last.
    """

    def update(update: Variables, states: Tree, local: Local) -> tuple[Message, Tree]:
        message, after = Message(update), []
        for link, state, key in zip(
            links, states, jax.random.split(local.key, len(links)), strict=True
        ):
            sent, state = link.send(message.update, state, local.replace(key=key))
            message = sent._replace(report=merged(message.report, sent.report))
            after.append(state)
        return message, after

    return Uplink(lambda setup: [link.init(setup) for link in links], update, True)
