"""The strategy that remembers its nodes, and chooses among them."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType
from flwr.serverapp import Grid

from fedfusion_jax.errors import InputError
from fedfusion_jax.integrations.clients import Client
from fedfusion_jax.integrations.conventions import find_output_layer
from fedfusion_jax.integrations.flower.strategy import FedFusion, as_client
from fedfusion_jax.integrations.known_clients import KnownClients, NodeEstimate
from fedfusion_jax.integrations.weighing import Diagnostics


class FedFusionAuto(FedFusion):
    """`FedFusion` with the cohorts and weights of `fedfusion_auto`.

    Args:
      output_layer: the names of the last dense layer's bias and kernel; by default, the last such
        pair in the model. With `()`, no labels are estimated, as for regression.
      choose: whether it chooses the nodes that train. Otherwise Flower draws them at random.
    """

    def __init__(
        self,
        *args: Any,
        output_layer: Sequence[str] | None = None,
        choose: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if self.settings:
            raise InputError("FedFusionAuto fits the VAE with fixed settings. Leave out settings.")
        self.output_layer, self.choose = output_layer, choose
        self._known = KnownClients()
        self._start: Client | None = None

    @property
    def estimates(self) -> dict[int, NodeEstimate]:
        """What is remembered of each node that has replied, by its id."""
        return self._known.estimates()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._start = as_client("the global model", arrays)
        head = find_output_layer(self._start.specs, self.output_layer)
        if head and server_round == 1:
            logging.getLogger("flwr").info("FedFusion estimates labels from %s and %s", *head)
        drawn = list(super().configure_train(server_round, arrays, config, grid))
        if not (drawn and self.choose):
            return drawn
        key = jax.random.fold_in(self._key(server_round), 1)
        nodes = self._known.choose(list(grid.get_node_ids()), len(drawn), server_round, key)
        return [Message(drawn[0].content, node, MessageType.TRAIN) for node in nodes]

    def _weigh(
        self, number: int, nodes: Sequence[int], clients: list[Client], examples: list[float]
    ) -> Diagnostics:
        assert self._start, "configure_train comes before aggregate_train"
        replies = dict(zip(nodes, zip(clients, examples, strict=True), strict=True))
        layers = self.norm_layers, self.output_layer
        return self._known.weigh(replies, self._start, number, self._key(number), *layers)
